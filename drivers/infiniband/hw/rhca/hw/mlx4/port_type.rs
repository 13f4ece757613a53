// SPDX-License-Identifier: GPL-2.0

//! Choosing between InfiniBand and Ethernet for each port, by `mlx4_core`'s rules.
//!
//! No command names a port's type. The firmware takes it from the form of SET_PORT.

use super::{
    commands::{QueryCounterSet, SensePort},
    port::Port,
    Mlx4,
};
use crate::{
    hw::vpi::{PortChoice, PortChoices, PortType, Vpi},
    icm::commands::CloseIb,
    params,
    prelude::*,
};
use prm::{cmd::cap, connectx as layout};

static TYPE_FILES: [&CStr; 2] = [c"mlx4_port1", c"mlx4_port2"];

impl Port {
    /// Whether it has this type, or for `None` both.
    fn offers(&self, kind: Option<PortType>) -> bool {
        match kind {
            Some(PortType::InfiniBand) => self.offer.infiniband,
            Some(PortType::Ethernet) => self.offer.ethernet,
            None => self.offer.infiniband && self.offer.ethernet,
        }
    }
}

impl Mlx4 {
    fn can_mix_types(&self) -> bool {
        self.hca.limits.has(cap::DUAL_PROTOCOL)
    }

    fn can_sense(&self, port: &Port) -> bool {
        port.offers(None) && self.can_mix_types() && self.has_sensing
    }

    /// What the cable of a port leads to, if the card can tell. A failure has been logged.
    fn sense(&self, number: u8, port: &Port) -> Option<PortType> {
        if !self.can_sense(port) || port.link_is_up.load(Relaxed) {
            return None;
        }
        match self.hca.engine.run(&SensePort { port: number }).ok()?.0 {
            layout::PORT_TYPE_IB => Some(PortType::InfiniBand),
            layout::PORT_TYPE_ETHERNET => Some(PortType::Ethernet),
            _ => None,
        }
    }

    fn default_choice(&self, number: u8, port: &Port) -> PortChoice {
        let is_ethernet = match port.offers(None) {
            true => params::wants_ethernet(number).unwrap_or(port.offer.suggests_ethernet),
            false => port.offer.ethernet,
        };
        let runs = if is_ethernet {
            PortType::Ethernet
        } else {
            PortType::InfiniBand
        };
        let is_auto = self.can_sense(port) && port.offer.senses_by_default;
        PortChoice {
            runs,
            asked: (!is_auto).then_some(runs),
        }
    }
}

impl Vpi for Mlx4 {
    fn type_files(&self) -> &'static [&'static CStr] {
        TYPE_FILES.get(..self.ports.len()).unwrap_or(&TYPE_FILES)
    }

    fn choose_types(&self, before: Option<PortChoices>) -> PortChoices {
        let mut choices = before.unwrap_or_default();
        for ((number, port), choice) in self.ports().zip(&mut choices) {
            // A reset may have brought new firmware.
            if before.is_none() || !port.offers(choice.asked) || !port.offers(Some(choice.runs)) {
                *choice = self.default_choice(number, port);
            }
        }
        let choices = self.sense_types(choices);
        for (port, choice) in self.ports.iter().zip(choices) {
            port.is_ethernet
                .store(choice.runs == PortType::Ethernet, Relaxed);
        }
        choices
    }

    fn check_offered(&self, port: u8, asked: Option<PortType>) -> Result {
        let fault = match asked {
            _ if !self.port(port)?.offers(asked) => "does not offer that type",
            None if !self.can_mix_types() && !self.has_sensing => "cannot sense its type",
            _ => return Ok(()),
        };
        self.hca.card().error(format_args!("port {port} {fault}"));
        Err(EOPNOTSUPP)
    }

    fn sense_types(&self, mut choices: PortChoices) -> PortChoices {
        for ((number, port), choice) in self.ports().zip(&mut choices) {
            if choice.asked.is_none() {
                choice.runs = self.sense(number, port).unwrap_or(choice.runs);
            }
        }
        choices
    }

    fn resolve(&self, choices: PortChoices) -> Result<PortChoices> {
        let choices = self.sense_types(choices).map(|choice| PortChoice {
            runs: choice.asked.unwrap_or(choice.runs),
            ..choice
        });
        let [first, second] = choices;
        if self.ports.len() > 1 && first.runs != second.runs && !self.can_mix_types() {
            self.hca
                .card()
                .error("both ports must have the same type; set the other one too");
            return Err(EOPNOTSUPP);
        }
        Ok(choices)
    }

    fn switch_types(&self, choices: &PortChoices) -> Result {
        // A counter set of RoCE may go to the other port. A failure is logged, and leaves old counts.
        for (number, _) in self.ports().filter(|(_, port)| port.is_ethernet()) {
            if let Some(set) = self.verbs_counter(number) {
                let modifier = u32::from(set) | layout::COUNTER_SET_CLEAR;
                let _ = self.hca.run(&QueryCounterSet { modifier });
            }
        }
        for ((number, port), choice) in self.ports().zip(choices) {
            // Its client may have closed it already.
            let _ = self.hca.engine.try_run(&CloseIb { port: number });
            port.link_is_up.store(false, Relaxed);
            port.is_ethernet
                .store(choice.runs == PortType::Ethernet, Relaxed);
            self.prepare_port(number)?;
        }
        Ok(())
    }
}
