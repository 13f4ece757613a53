// SPDX-License-Identifier: GPL-2.0

//! iPXE as a second judge of the model. Its drivers were written from the manuals, and boot real
//! cards. A Linux guest runs OpenSM and a web server for it.

use crate::check::has;
use crate::session::Session;
use crate::suite::{Machine, Stage, Suite, ADDRESSES};
use anyhow::{ensure, Result};
use std::time::Duration;

const IPXE_SERVER: &str = include_str!("../../guest/ipxe-server");

const CARDS: [&str; 3] = ["arbel", "connectx2", "connectx3"];
/// The lines of the file, of some 100 bytes each. It goes round each of iPXE's rings several times.
const LINES: u64 = 4000;
/// The most bytes of a packet.
const MTU: u64 = 2048;

/// Serves a file, and gives its length and last value.
fn serve_file(t: &mut Session<'_>, port: usize) -> Result<(u64, String)> {
    let seed = (t.seed as u16).to_string();
    let text = t.script(IPXE_SERVER, &[&port.to_string(), &seed, &LINES.to_string()])?;
    let (length, last) = text.trim_end().split_once('\n').unwrap_or_default();
    Ok((length.parse()?, last.into()))
}

/// `card` is the model's number for it.
fn fetch(t: &mut Session<'_>, card: usize) -> Result<()> {
    let (server, port) = (ADDRESSES[0], 8000 + card);
    let (length, last) = serve_file(t, port)?;
    let script = format!(
        "set net0/ip 10.0.0.{}
        set net0/netmask 255.255.255.0
        ifopen net0
        iflinkwait net0
        imgfetch http://{server}:{port}/file
        imgstat file
        set value first
        imgexec file
        ifclose net0
        echo last value ${{value}}\n",
        10 + card
    );
    let model = t.guest.model.clone();
    let console = vm::run_ipxe(&model, card, &script, Duration::from_secs(120));
    let stats = model.stats()?.swap_remove(card);
    let violations = &stats.violations;
    ensure!(violations.is_empty(), "{violations:#?}");
    has(
        &console?,
        &[
            &format!("^file : {length} bytes"),
            &format!("^last value {last}$"),
        ],
    )?;
    let received = stats.packets["received"];
    ensure!(received > length / MTU, "the card got {received} packets");
    // iPXE starts and stops a card once to probe it, and once to use it.
    let closed = stats.commands["CLOSE_HCA"];
    ensure!(closed == 2, "the card was closed {closed} times");
    Ok(())
}

pub fn suite() -> Suite {
    let machine = Machine {
        spare: &CARDS,
        packages: &[vm::IPXE_PACKAGE],
        cpus: 1,
        ..Machine::new(&["sinai"], Stage::Ip)
    };
    let mut suite = Suite::in_guest("ipxe", machine);
    for (card, name) in (1..).zip(CARDS) {
        suite.add(format!("fetch/{name}"), move |t| fetch(t, card));
    }
    suite.sampled(8, 8)
}
