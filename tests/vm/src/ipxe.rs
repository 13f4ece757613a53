// SPDX-License-Identifier: GPL-2.0

//! A machine that runs iPXE, whose drivers are a second judge of the model.

use crate::host::Process;
use crate::model::Model;
use crate::root::Root;
use anyhow::{bail, ensure, Context, Result};
use std::fs::{self, File};
use std::process::Stdio;
use std::time::{Duration, Instant};

/// The Debian package that has iPXE.
pub const IPXE_PACKAGE: &str = "ipxe";
const IMAGE: &str = "usr/lib/ipxe/ipxe.lkrn";

/// Runs `script` in iPXE, on a machine that has only `card` of `model`, and waits at most `limit`
/// for its end. Returns what the console showed.
pub fn run_ipxe(model: &Model, card: usize, script: &str, limit: Duration) -> Result<String> {
    let root = Root::with_packages(&[IPXE_PACKAGE])?;
    let path = |suffix| model.dir.path().join(format!("ipxe{card}{suffix}"));
    let (console, log) = (path("-console.log"), path("-qemu.log"));
    fs::write(path(""), format!("#!ipxe\n{script}"))?;

    let mut qemu = crate::qemu::machine("128M");
    // With no graphics the BIOS uses the serial port. When iPXE has ended there is nothing else to
    // boot, and that ends QEMU.
    qemu.args(["-machine", "graphics=off", "-serial", "stdio"]);
    qemu.args(["-accel", "tcg", "-boot", "reboot-timeout=0"]);
    qemu.args(&model.cards[card].qemu);
    qemu.arg("-kernel").arg(root.path().join(IMAGE));
    qemu.arg("-initrd").arg(path(""));
    qemu.stdin(Stdio::null());
    qemu.stdout(File::create(&console)?);
    qemu.stderr(File::create(&log)?);
    let mut qemu = Process(qemu.spawn().context("cannot start QEMU")?);

    let start = Instant::now();
    let status = loop {
        model.check_alive()?;
        if let Some(status) = qemu.ended() {
            break status;
        }
        if start.elapsed() > limit {
            let shown = crate::console::tail(&console);
            bail!("iPXE did not end in {limit:?}\n{}", plain(&shown));
        }
        std::thread::sleep(Duration::from_millis(50));
    };
    let errors = crate::console::tail(&log);
    ensure!(status.success(), "QEMU failed ({status}): {errors}");
    Ok(plain(&String::from_utf8_lossy(&fs::read(console)?)))
}

/// A console's text without its escape sequences and carriage returns.
fn plain(text: &str) -> String {
    let controls = regex_lite::Regex::new(r"\x1b(c|\[[\d;?]*[A-Za-z])|\r");
    controls
        .expect("a valid pattern")
        .replace_all(text, "")
        .into()
}
