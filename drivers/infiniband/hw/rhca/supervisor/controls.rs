// SPDX-License-Identifier: GPL-2.0

//! How users see and set the types of a card's ports: a sysfs file for each, and devlink.

use super::{service::Service, Supervised};
use crate::{
    hw::vpi::{PortChoice, PortChoices, PortType},
    pci::Card,
    prelude::*,
};
use core::fmt;
use kext::sysfs::{self, File};
#[cfg(ethernet)]
use net::devlink::{self, Devlink};

/// The ports' types, which last through every restart. Reading them does not wait for the supervisor.
#[pin_data]
pub(super) struct PortTypes {
    /// Only the holder of the supervisor's mutex changes them.
    #[pin]
    choices: Mutex<PortChoices>,
    files: &'static [&'static CStr],
    #[cfg(ethernet)]
    devlink_ports: KVec<devlink::Port>,
    #[cfg(ethernet)]
    devlink: Arc<Devlink>,
}

impl PortTypes {
    /// There is a port for each of the `files`. The supervisor's mutex must not be held, either here or
    /// when the result is dropped, as devlink's lock comes before it.
    #[cfg(ethernet)]
    pub(super) fn new(
        card: &Card,
        files: &'static [&'static CStr],
        choices: PortChoices,
    ) -> Result<Arc<Self>> {
        let (devlink, mut devlink_ports) = (Devlink::new(card.function.device())?, KVec::new());
        for index in 1..=u32::try_from(files.len())? {
            devlink_ports.push(devlink::Port::new(&devlink, index)?, GFP_KERNEL)?;
        }
        let init =
            pin_init!(Self { choices <- new_mutex!(choices), files, devlink_ports, devlink });
        Arc::pin_init(init, GFP_KERNEL)
    }

    #[cfg(not(ethernet))]
    pub(super) fn new(
        _: &Card,
        files: &'static [&'static CStr],
        choices: PortChoices,
    ) -> Result<Arc<Self>> {
        Arc::pin_init(
            pin_init!(Self { choices <- new_mutex!(choices), files }),
            GFP_KERNEL,
        )
    }

    pub(super) fn get(&self) -> PortChoices {
        *self.choices.lock()
    }

    pub(super) fn set(&self, choices: PortChoices) {
        *self.choices.lock() = choices;
    }

    /// The numbers and the devlink ports of those that run `kind`.
    #[cfg(ethernet)]
    pub(super) fn ports_that_run(
        &self,
        kind: PortType,
    ) -> impl Iterator<Item = (u8, &devlink::Port)> {
        let ports = (1..=u8::MAX).zip(self.devlink_ports.iter()).zip(self.get());
        ports.filter_map(move |(port, choice)| (choice.runs == kind).then_some(port))
    }
}

/// The sysfs file of a port.
struct TypeFile<F: Supervised> {
    port: u8,
    types: Arc<PortTypes>,
    service: Arc<Mutex<Service<F>>>,
}

impl<F: Supervised> sysfs::Setting for TypeFile<F> {
    fn show(&self, out: &mut dyn fmt::Write) -> fmt::Result {
        let choices = self.types.get();
        let PortChoice { runs, asked } =
            choices.get(usize::from(self.port - 1)).ok_or(fmt::Error)?;
        let name = match runs {
            PortType::InfiniBand => "ib",
            PortType::Ethernet => "eth",
        };
        match asked {
            Some(_) => writeln!(out, "{name}"),
            None => writeln!(out, "auto ({name})"),
        }
    }

    fn store(&self, text: &[u8]) -> Result {
        let asked = match text {
            b"ib" => Some(PortType::InfiniBand),
            b"eth" => Some(PortType::Ethernet),
            b"auto" => None,
            _ => return Err(EINVAL),
        };
        self.service.lock().ask_port_type(self.port, asked)
    }
}

#[cfg(ethernet)]
struct DevlinkRequests<F: Supervised>(Arc<Mutex<Service<F>>>);

#[cfg(ethernet)]
impl<F: Supervised> devlink::Operations for DevlinkRequests<F> {
    fn set_port_type(&self, index: u32, kind: devlink::PortType) -> Result {
        let asked = match kind {
            devlink::PortType::InfiniBand => Some(PortType::InfiniBand),
            devlink::PortType::Ethernet => Some(PortType::Ethernet),
            devlink::PortType::Auto => None,
        };
        self.0.lock().ask_port_type(index.try_into()?, asked)
    }
}

/// Dropping this waits for users' requests, which take the supervisor's mutex.
pub(super) struct Controls<F: Supervised> {
    _files: KVec<Pin<KBox<File<TypeFile<F>>>>>,
    #[cfg(ethernet)]
    _devlink: devlink::Registration,
}

impl<F: Supervised> Controls<F> {
    pub(super) fn new(
        card: &Card,
        service: &Arc<Mutex<Service<F>>>,
        types: &Arc<PortTypes>,
    ) -> Result<Self> {
        let mut files = KVec::new();
        for (port, name) in (1..=u8::MAX).zip(types.files) {
            let (types, service) = (types.clone(), service.clone());
            let file = File::new(
                card.function.device(),
                name,
                TypeFile {
                    port,
                    types,
                    service,
                },
            )?;
            files.push(file, GFP_KERNEL)?;
        }
        Ok(Self {
            _files: files,
            #[cfg(ethernet)]
            _devlink: devlink::Registration::new(&types.devlink, DevlinkRequests(service.clone()))?,
        })
    }
}
