// SPDX-License-Identifier: GPL-2.0

//! A card's folder in debugfs, and that of the last card that could not be started.
//!
//! Only the format of `dump` is stable.

use crate::{
    cmd::{Dump, Journal},
    hw::Family,
    pci::Card,
    prelude::*,
    Folder,
};
use core::fmt::Display;
use kernel::str::CString;
use kext::shelf::Shelf;

/// The folder of the last card that failed to start. It stays after the unbind.
static REFUSED: Shelf<Folder> = Shelf::empty();

fn folder(prefix: &str, card: &Card) -> Result<Folder> {
    let name = CString::try_from_fmt(fmt!("{}-{}", prefix, card.function.device().name()))?;
    Ok(Folder::new(&name))
}

/// Makes a running card's folder, which lasts until the result is dropped.
pub(crate) fn show<F: Family>(hw: &Arc<F>) -> Result<Folder> {
    let (engine, mut folder) = (hw.engine(), folder("rhca", hw.engine().card())?);
    folder.file(c"commands", engine.clone(), |engine, f| {
        engine.journal().fmt(f)
    })?;
    folder.file(c"slots", engine.clone(), |engine, f| engine.show_slots(f))?;
    F::add_files(hw, &mut folder)?;
    Ok(folder)
}

/// Keeps the dump of a card that could not be started, in place of the last one.
pub(crate) fn show_refused(card: &Card, journal: Arc<Journal>) -> Result {
    // The old folder may have the same name.
    REFUSED.set(None);
    let mut folder = folder("rhca-refused", card)?;
    folder.file(c"dump", (Dump::of(card), journal), |(dump, journal), f| {
        dump.write(journal, f)
    })?;
    REFUSED.set(Some(KBox::pin(folder, GFP_KERNEL)?));
    Ok(())
}

/// Removes the folder of [`show_refused`] when dropped.
pub(crate) struct RefusedFolder;

impl Drop for RefusedFolder {
    fn drop(&mut self) {
        REFUSED.set(None);
    }
}
