// SPDX-License-Identifier: GPL-2.0

//! QEMU's command line.

use crate::config::Config;
use crate::model::{Card, Model};
use crate::protocol::{AGENT_PORT, CONTROL_PORT};
use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

/// Keeps the boot short, and ends the guest at an oops.
const KERNEL_ARGUMENTS: &str = "loglevel=5 printk.devkmsg=on sysrq_always_enabled oops=panic \
    panic=-1 mitigations=off nokaslr cryptomgr.notests audit=0 lsm=capability";
const X86_ARGUMENTS: &str = "console=ttyS0 no_timer_check tsc=reliable i8042.nokbd i8042.noaux";
const ARM64_ARGUMENTS: &str = "console=ttyAMA0";

/// A machine may have `/dev/kvm` although its processor cannot run a guest.
fn kvm_works() -> bool {
    let cpu = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    cpu.split_whitespace()
        .any(|flag| flag == "vmx" || flag == "svm")
        && File::options()
            .read(true)
            .write(true)
            .open("/dev/kvm")
            .is_ok()
}

/// Exports `path` to the guest under `tag`.
fn export(qemu: &mut Command, tag: &str, path: &Path, readonly: &str) {
    let path = path.to_string_lossy().replace(',', ",,");
    let options = "security_model=none,multidevs=remap";
    qemu.args([
        "-fsdev",
        &format!("local,id={tag},path={path},{options},readonly={readonly}"),
    ]);
    qemu.args([
        "-device",
        &format!("virtio-9p-pci,fsdev={tag},mount_tag={tag}"),
    ]);
}

/// Each card has a bus of its own. Slot 0 of a conventional one is the hot-plug controller's.
pub(crate) fn pci_address(index: usize, card: &Card) -> String {
    format!("0000:{:02x}:{:02x}.0", index + 1, u8::from(!card.express))
}

/// A bare machine of this `kind`. It shares its `memory` with the model, for the cards' DMA, and
/// ends when it reboots or when its parent does.
fn bare_machine(program: &Path, kind: &str, memory: &str) -> Command {
    let mut qemu = Command::new(program);
    qemu.args(["-nodefaults", "-no-user-config", "-no-reboot"]);
    qemu.args(["-display", "none", "-run-with", "exit-with-parent=on"]);
    let backend = format!("memory-backend-memfd,id=ram,size={memory},share=on");
    qemu.args(["-m", memory, "-object", &backend]);
    qemu.args(["-machine", &format!("{kind},memory-backend=ram")]);
    qemu
}

/// The x86 machine on which Linux and iPXE both run.
pub(crate) fn machine(memory: &str) -> Command {
    let kind = "q35,sata=off,smbus=off,smm=off";
    bare_machine("qemu-system-x86_64".as_ref(), kind, memory)
}

/// The guest's machine with its processors, and what its kernel must be told of them.
fn platform(config: &Config) -> (Command, &'static str) {
    if let Some(cross) = &config.kernel.cross {
        let mut qemu = bare_machine(&cross.qemu, "virt,gic-version=3", &config.memory);
        // It has every page size, and no pointer authentication, which is slow to emulate.
        qemu.args(["-accel", "tcg", "-cpu", "neoverse-n1"]);
        return (qemu, ARM64_ARGUMENTS);
    }
    let mut qemu = machine(&config.memory);
    qemu.args(config.plugin.iter().flat_map(|plugin| ["-plugin", plugin]));
    qemu.args(if config.plugin.is_none() && kvm_works() {
        ["-accel", "kvm", "-cpu", "host"]
    } else {
        ["-accel", "tcg", "-cpu", "max,la57=off"]
    });
    (qemu, X86_ARGUMENTS)
}

/// The command that boots a guest. `files` is its `/rhca`, and QEMU connects to the sockets
/// `console`, `agent` and `monitor`, whose paths start with `sockets`.
pub(crate) fn command(config: &Config, model: &Model, files: &Path, sockets: &str) -> Command {
    let (mut qemu, own) = platform(config);
    let mut arguments = format!("{own} {KERNEL_ARGUMENTS} {}", config.arguments);
    qemu.args(["-smp", &config.cpus.to_string()]);
    // After a bus reset Linux waits for a faster port to report its link, which QEMU's never does.
    qemu.args(["-global", "pcie-root-port.x-speed=5"]);
    if config.kernel.sanitized {
        // KASAN and kmemleak take stack traces for each of the MAD layer's receive buffers.
        arguments += " ib_core.recv_queue_size=64";
    }
    if config.iommu {
        qemu.args(["-device", "intel-iommu,caching-mode=on"]);
        arguments += " intel_iommu=on iommu.strict=1";
    }

    for card in &model.cards[config.cards.clone()] {
        qemu.args(&card.qemu);
    }

    export(&mut qemu, "tree", config.root.path(), "on");
    export(&mut qemu, "kernel", &config.kernel.modules_dir, "on");
    export(&mut qemu, "rhca", files, "on");
    if let Some(built) = config.module.as_ref().and_then(|module| module.0.parent()) {
        export(&mut qemu, "module", built, "on");
    }
    if let Some(share) = &config.share {
        export(&mut qemu, "share", share, "off");
        arguments += " RHCA_SHARE=/share";
    }
    if let Some(workdir) = &config.workdir {
        export(&mut qemu, "workdir", workdir, "off");
    }

    for name in ["console", "agent", "monitor"] {
        qemu.args([
            "-chardev",
            &format!("socket,id={name},path={sockets}{name}"),
        ]);
    }
    qemu.args([
        "-chardev",
        &format!("socket,id=hcactl,path={}", model.control_socket()),
    ]);
    qemu.args(["-serial", "chardev:console", "-monitor", "chardev:monitor"]);
    qemu.args(["-device", "virtio-serial-pci,max_ports=3"]);
    for (name, port) in [("agent", AGENT_PORT), ("hcactl", CONTROL_PORT)] {
        qemu.args([
            "-device",
            &format!("virtserialport,chardev={name},name={name},nr={port}"),
        ]);
    }
    if config.terminal {
        qemu.args(["-chardev", "stdio,id=terminal,signal=off"]);
        qemu.args(["-device", "virtconsole,chardev=terminal,nr=0"]);
    }
    if config.gdb {
        qemu.args([
            "-chardev",
            &format!("socket,id=gdb,path={sockets}gdb,server=on,wait=off"),
        ]);
        qemu.args(["-gdb", "chardev:gdb"]);
    }

    qemu.arg("-kernel").arg(&config.kernel.image);
    qemu.arg("-initrd").arg(files.join("initramfs"));
    qemu.args(["-append", &arguments]);
    qemu
}
