// SPDX-License-Identifier: GPL-2.0

//! Verbs give back all that they took of the driver's tables, whether they succeed or fail.

use super::verbs::verbs_test;
use crate::check::{find, has};
use crate::session::Session;
use anyhow::{ensure, Context, Result};

/// A table keeps the chunk of ICM that was emptied last.
const SPARE_KIB: u64 = 256;

/// The file `icm` of debugfs.
fn tables(t: &mut Session<'_>, card: usize) -> Result<String> {
    let address = t.guest.pci_address(card);
    t.busybox(&format!("cat /sys/kernel/debug/rhca-{address}/icm"))
}

/// Runs `work`, after which each table must have as many entries in use as before.
fn leaves_nothing(
    t: &mut Session<'_>,
    card: usize,
    work: impl FnOnce(&mut Session<'_>) -> Result<()>,
) -> Result<()> {
    let before = tables(t, card)?;
    work(t)?;
    let after = tables(t, card)?;
    for table in ["qp", "srq", "cq", "mpt", "mcg", "mtt"] {
        let row = format!(r"^{table} +(\d+) ");
        let (before, after) = (find(&before, &row)?, find(&after, &row)?);
        ensure!(
            before == after,
            "the {table} table had {before} entries in use, and now has {after}"
        );
    }
    Ok(())
}

/// Runs `case`, whose `nth` `command` is refused.
fn refused(t: &mut Session<'_>, card: usize, case: &str, command: &str, nth: u32) -> Result<()> {
    let before = t.stats(card)?.faults_injected;
    t.guest
        .model
        .fault(card, &format!("fail:{command}#{nth}=EXCEED_LIM"))?;
    let result = verbs_test(t, case, card, card);
    t.guest.model.fault(card, "clear")?;
    let struck = t.stats(card)?.faults_injected > before;
    ensure!(struck, "{case} sent no {command} number {nth}");
    let error = result.err().with_context(|| format!("{case} passed"))?;
    has(&error.to_string(), &[r"\(os error \d+\)"])
}

/// Objects of many sizes come and go, and then the card refuses one of each kind.
pub fn entries(t: &mut Session<'_>, card: usize) -> Result<()> {
    for case in ["every-object", "iova", "cq-resize"] {
        leaves_nothing(t, card, |t| verbs_test(t, case, card, card).map(drop)).context(case)?;
    }
    for command in ["SW2HW_CQ", "SW2HW_MPT", "SW2HW_SRQ", "WRITE_MGM"] {
        leaves_nothing(t, card, |t| refused(t, card, "every-object", command, 1))
            .context(command)?;
    }
    Ok(())
}

/// The card refuses each chunk of a long region's MTT entries in turn.
pub fn chunks(t: &mut Session<'_>, card: usize) -> Result<()> {
    let mapped = |t: &mut Session<'_>| -> Result<u64> {
        Ok(find(&tables(t, card)?, r"^mtt .* (\d+)$")?.parse()?)
    };
    let before = mapped(t)?;
    for nth in [3, 2, 1] {
        leaves_nothing(t, card, |t| refused(t, card, "long-region", "MAP_ICM", nth))?;
        let after = mapped(t)?;
        ensure!(
            after <= before + SPARE_KIB,
            "the MTT had {before} KiB mapped, and has {after} after MAP_ICM number {nth} failed"
        );
    }
    leaves_nothing(t, card, |t| {
        verbs_test(t, "long-region", card, card).map(drop)
    })
}
