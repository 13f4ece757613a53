// SPDX-License-Identifier: GPL-2.0

//! The test modules in `client`, which are kernel clients of the InfiniBand core.

use crate::session::Session;
use anyhow::{bail, Context, Result};
use std::path::Path;
use std::process::Command;
use vm::{protocol::Event, Driver, Kernel, KernelChoice};

/// Builds the module, and gives it without its debugging information.
pub fn build(choice: &KernelChoice, name: &str) -> Result<Vec<u8>> {
    let kernel = Kernel::prepare(choice)?;
    let driver = kernel.build_module(&[])?.0;
    let folder = driver.parent().context("a module lies in a folder")?;
    let built = vm::output(
        Command::new(vm::top().join("scripts/module"))
            .env("RHCA_SOURCE", vm::top().join("tests/scenarios/client"))
            .arg(&kernel.build)
            .arg(format!("CLIENT={name}"))
            .arg(format!("DRIVER={}", folder.display())),
    )?;
    let module = Path::new(built.trim_end()).with_file_name(format!("{name}.ko"));
    let mut strip = Command::new("llvm-objcopy");
    Ok(strip
        .arg("--strip-debug")
        .arg(module)
        .arg("-")
        .output()?
        .stdout)
}

/// Loads `test_client` with `parameters`, into a guest of this `kernel`.
pub fn load(t: &mut Session<'_>, kernel: &KernelChoice, parameters: &str) -> Result<()> {
    insert(t, &build(kernel, "test_client")?, parameters)
}

/// What `test_requests` knows `card` by.
pub fn lid(t: &mut Session<'_>, card: usize) -> Result<String> {
    let lid = t.busybox(&format!("cat {}/infiniband/*/ports/1/lid", t.pci(card)))?;
    Ok(lid.trim().into())
}

/// Has `test_requests` check the edge cases of the kernel's verbs on `card`, whose port is Active.
pub fn edges(t: &mut Session<'_>, card: usize) -> Result<()> {
    edges_on(t, &KernelChoice::Stock, card)
}

/// The same in a guest of this `kernel`.
pub fn edges_on(t: &mut Session<'_>, kernel: &KernelChoice, card: usize) -> Result<()> {
    let lid = lid(t, card)?;
    // The C drivers pass an entry of no bytes on, and a card takes that for 2 GiB.
    let empty_entries = u8::from(t.driver == Driver::Rust);
    let parameters = format!("edges={lid} empty_entries={empty_entries}");
    insert(t, &build(kernel, "test_requests")?, &parameters)?;

    t.busybox("rmmod test_requests").map(drop)
}

/// Loads a `module` that [`build`] gave.
pub fn insert(t: &mut Session<'_>, module: &[u8], parameters: &str) -> Result<()> {
    let job = t.spawn(&format!(
        "cat >/tmp/client.ko; insmod /tmp/client.ko {parameters}"
    ));
    let Event::WantsInput = t.guest.next_event(&job)? else {
        bail!("the guest does not take the module");
    };
    job.input(module);
    t.join(&job, "insmod").map(drop)
}
