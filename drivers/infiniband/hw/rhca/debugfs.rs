// SPDX-License-Identifier: GPL-2.0

//! A running card's folder in debugfs. Only the format of `dump` is stable.

use crate::{
    board::{MEMORY_BAR, REGISTER_BAR, UAR_BAR},
    card::Card,
    hca::Hca,
};
use core::fmt::{self, Display, Formatter};
use kernel::{debugfs::Scope, prelude::*, str::CString, sync::Arc};
use prm::{
    checked::Format,
    mad::{PortInfo, SubnetAttribute},
    Layout,
};

/// A card, and what it has if it has verbs.
pub(crate) type Shown = (Arc<Card>, Option<Arc<Hca>>);

/// Makes the folder, which lasts until the result is dropped.
pub(crate) fn show(card: &Arc<Card>, hca: Option<&Arc<Hca>>) -> Result<Pin<KBox<Scope<Shown>>>> {
    let name = CString::try_from_fmt(fmt!("rhca-{}", card.function.device().name()))?;
    let shown = (card.clone(), hca.cloned());
    let folder = Scope::dir(shown, &name, |(card, hca), folder| {
        folder.read_callback_file(c"commands", card, &|card: &Arc<Card>, f| {
            Display::fmt(&*card.engine.journal.lock(), f)
        });
        folder.read_callback_file(c"slots", card, &|card: &Arc<Card>, f| {
            card.engine.show_slots(f)
        });
        if let Some(hca) = hca {
            folder.read_callback_file(c"limits", hca, &limits);
            folder.read_callback_file(c"icm", hca, &icm);
            folder.read_callback_file(c"dump", hca, &dump);
        }
    });
    KBox::pin_init(folder, GFP_KERNEL)
}

fn limits(hca: &Arc<Hca>, f: &mut Formatter<'_>) -> fmt::Result {
    writeln!(f, "{:#?}\n{:#?}", hca.firmware, hca.limits)?;
    hca.ports
        .iter()
        .try_for_each(|port| writeln!(f, "{:#?}", port.limits))
}

fn icm(hca: &Arc<Hca>, f: &mut Formatter<'_>) -> fmt::Result {
    writeln!(
        f,
        "table          used          base   entries  each  mapped_kib"
    )?;
    let pools = &hca.pools;
    let all = [
        ("qp", &pools.qps),
        ("srq", &pools.srqs),
        ("cq", &pools.cqs),
        ("eq", &pools.eqs),
        ("mpt", &pools.mpts),
        ("mcg", &pools.mcgs),
    ];
    all.iter().try_for_each(|(name, pool)| pool.show(name, f))?;
    pools.mtts.show(f)?;
    writeln!(f, "profile: {} KiB", hca.plan.size / 1024)
}

fn line(f: &mut Formatter<'_>, name: &dyn Display, modifier: u32, bytes: &[u8]) -> fmt::Result {
    write!(f, "{name} {modifier} ")?;
    bytes.iter().try_for_each(|byte| write!(f, "{byte:02x}"))?;
    writeln!(f)
}

/// The card's replies, for `hcasim import`.
fn dump(hca: &Arc<Hca>, f: &mut Formatter<'_>) -> fmt::Result {
    let function = &hca.card.function;
    writeln!(f, "rhca-dump 1")?;
    let pci = function.pci();
    line(f, &"PCI_DEVICE", 0, &pci.device_id().to_be_bytes())?;
    line(f, &"PCI_REVISION", 0, &[pci.revision_id()])?;
    for index in [REGISTER_BAR, UAR_BAR, MEMORY_BAR] {
        line(
            f,
            &"BAR_SIZE",
            index,
            &function.bar(index).size.to_be_bytes(),
        )?;
    }
    for raw in &hca.card.engine.journal.lock().replies {
        line(f, &raw.opcode, raw.modifier, &raw.bytes)?;
    }
    let attributes = [
        (SubnetAttribute::NODE_INFO, 0),
        (SubnetAttribute::PORT_INFO, 1),
        (SubnetAttribute::MLNX_PORT_INFO, 1),
    ];
    let count = if hca.card.format() == Format::ConnectX {
        3
    } else {
        2
    };
    for (attribute, modifier) in attributes.into_iter().take(count) {
        // The reader names a line that is missing.
        let Ok(mut data) = hca.query_agent(1, attribute, modifier) else {
            continue;
        };
        if attribute == SubnetAttribute::PORT_INFO {
            // The management key is the subnet's secret.
            let info = PortInfo::decode(&data);
            PortInfo { mkey: 0, ..info }.encode_into(&mut data);
        }
        line(f, &attribute, modifier, &data)?;
    }
    Ok(())
}
