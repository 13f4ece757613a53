// SPDX-License-Identifier: GPL-2.0

//! A card's folder in debugfs. Only the format of `dump` is stable.

use crate::{
    board::{Chip, MEMORY_BAR, REGISTER_BAR, UAR_BAR},
    card::Card,
    cmd::Raw,
    hca::Hca,
};
use core::fmt::{self, Display, Formatter};
use kernel::{debugfs::Scope, prelude::*, str::CString, sync::Arc};
use kext::shelf::Shelf;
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

/// What a dump says of the PCI function.
struct PciIdentity {
    device: u16,
    revision: u8,
    bar_sizes: [(u32, u64); 3],
}

impl PciIdentity {
    fn of(card: &Card) -> Self {
        let function = &card.function;
        Self {
            device: function.pci().device_id(),
            revision: function.pci().revision_id(),
            bar_sizes: [REGISTER_BAR, UAR_BAR, MEMORY_BAR].map(|bar| (bar, function.bar(bar).size)),
        }
    }
}

/// The part of a dump that needs no running card.
fn start_dump(pci: &PciIdentity, replies: &[Raw], f: &mut Formatter<'_>) -> fmt::Result {
    writeln!(f, "rhca-dump 1")?;
    line(f, &"PCI_DEVICE", 0, &pci.device.to_be_bytes())?;
    line(f, &"PCI_REVISION", 0, &[pci.revision])?;
    for (bar, size) in pci.bar_sizes {
        line(f, &"BAR_SIZE", bar, &size.to_be_bytes())?;
    }
    replies
        .iter()
        .try_for_each(|raw| line(f, &raw.opcode, raw.modifier, &raw.bytes))
}

/// What a card had said when its start failed.
type Refused = (PciIdentity, KVec<Raw>);

/// The folder of the last such card. It outlives the binding.
static REFUSED: Shelf<Scope<Refused>> = Shelf::empty();

/// Keeps the dump of a card that could not be started, in place of the last one.
pub(crate) fn show_refused(card: &Card) -> Result {
    if card.chip == Chip::Mlx5 {
        return Ok(());
    }
    // The old folder may have the same name.
    REFUSED.set(None);
    let name = CString::try_from_fmt(fmt!("rhca-refused-{}", card.function.device().name()))?;
    let replies = core::mem::take(&mut card.engine.journal.lock().replies);
    let folder = Scope::dir((PciIdentity::of(card), replies), &name, |data, folder| {
        folder.read_callback_file(c"dump", data, &|(pci, replies): &Refused, f| {
            start_dump(pci, replies, f)
        });
    });
    REFUSED.set(Some(KBox::pin_init(folder, GFP_KERNEL)?));
    Ok(())
}

/// Removes the folder of [`show_refused`] when dropped.
pub(crate) struct RefusedFolder;

impl Drop for RefusedFolder {
    fn drop(&mut self) {
        REFUSED.set(None);
    }
}

/// The card's replies, for `hcasim import`.
fn dump(hca: &Arc<Hca>, f: &mut Formatter<'_>) -> fmt::Result {
    let card = &hca.card;
    start_dump(
        &PciIdentity::of(card),
        &card.engine.journal.lock().replies,
        f,
    )?;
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
