// SPDX-License-Identifier: GPL-2.0

//! The callbacks, for version 7 of QEMU's plugin interface.
//!
//! Watching each memory access is slow, so nothing is watched before the guest's first marker.

use crate::calls::{Instruction, Window};
use crate::marker::{BEGIN, END, REACHED};
use crate::x86::{kind, Kind};
use std::ffi::{c_char, c_int, c_void, CStr};
use std::fs::{self, File};
use std::io::Write;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::ptr::null;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, OnceLock};

type Opaque = *const c_void;
type OnTranslation = unsafe extern "C" fn(Opaque, Opaque);
type OnExecution = unsafe extern "C" fn(u32, Opaque);
type OnAccess = unsafe extern "C" fn(u32, u32, u64, Opaque);
type OnInterrupt = extern "C" fn(u32, c_int, u64, u64, Opaque);

const NO_REGISTERS: c_int = 0;
const WRITES: c_int = 2;
const READS_AND_WRITES: c_int = 3;
const INTERRUPTS: c_int = 1;
const LONGEST_INSTRUCTION: usize = 15;
const KERNEL_START: u64 = 1 << 63;

extern "C" {
    fn qemu_plugin_reset(id: u64, done: extern "C" fn(Opaque), data: Opaque);
    fn qemu_plugin_register_vcpu_tb_trans_cb(id: u64, call: OnTranslation, data: Opaque);
    fn qemu_plugin_register_vcpu_discon_cb(id: u64, kinds: c_int, call: OnInterrupt, data: Opaque);

    fn qemu_plugin_register_vcpu_insn_exec_cb(
        instruction: Opaque,
        call: OnExecution,
        flags: c_int,
        data: Opaque,
    );
    fn qemu_plugin_register_vcpu_mem_cb(
        instruction: Opaque,
        call: OnAccess,
        flags: c_int,
        accesses: c_int,
        data: Opaque,
    );
    fn qemu_plugin_tb_n_insns(tb: Opaque) -> usize;
    fn qemu_plugin_tb_get_insn(tb: Opaque, index: usize) -> Opaque;
    fn qemu_plugin_insn_data(instruction: Opaque, bytes: *mut u8, len: usize) -> usize;
    fn qemu_plugin_insn_vaddr(instruction: Opaque) -> u64;
    fn qemu_plugin_get_hwaddr(access: u32, address: u64) -> Opaque;
    fn qemu_plugin_hwaddr_is_io(address: Opaque) -> bool;
}

#[no_mangle]
static qemu_plugin_version: c_int = 7;

/// The plugin's id, and its folder.
static SELF: OnceLock<(u64, PathBuf)> = OnceLock::new();
static DRIVERS: LazyLock<Vec<RangeInclusive<u64>>> = LazyLock::new(read_drivers);
static WINDOW: Mutex<Option<Window>> = Mutex::new(None);
/// Spares the lock while there is no window.
static IS_OPEN: AtomicBool = AtomicBool::new(false);

fn installed() -> (u64, &'static Path) {
    let (id, folder) = SELF.get().expect("callbacks follow the installation");
    (*id, folder)
}

fn read_drivers() -> Vec<RangeInclusive<u64>> {
    let text = fs::read_to_string(installed().1.join("drivers")).expect("a list of drivers");
    let address = |word| u64::from_str_radix(word, 16).expect("an address");
    let pairs = text.lines().filter_map(|line| line.split_once(' '));
    Vec::from_iter(pairs.map(|(first, last)| address(first)..=address(last)))
}

fn with_window(change: impl FnOnce(&mut Window)) {
    if IS_OPEN.load(Relaxed) {
        WINDOW.lock().expect("a panic aborts").as_mut().map(change);
    }
}

/// # Safety
///
/// QEMU calls it once, with the plugin's arguments.
#[no_mangle]
unsafe extern "C" fn qemu_plugin_install(
    id: u64,
    _info: Opaque,
    count: c_int,
    arguments: *const *const c_char,
) -> c_int {
    // SAFETY: By the safety requirement.
    let argument = (count == 1).then(|| unsafe { CStr::from_ptr(*arguments) }.to_str().ok());
    let Some(folder) = argument.flatten().and_then(|it| it.strip_prefix("folder=")) else {
        return -1;
    };
    SELF.get_or_init(|| (id, folder.into()));
    // SAFETY: The id is ours.
    unsafe { qemu_plugin_register_vcpu_tb_trans_cb(id, await_marker, null()) };
    0
}

/// Each instruction of a block, as QEMU names it and as it is counted.
///
/// # Safety
///
/// QEMU is translating `tb`.
unsafe fn instructions(tb: Opaque) -> Vec<(Opaque, Instruction)> {
    // SAFETY: By the safety requirement. QEMU writes no more bytes than it is offered.
    unsafe {
        Vec::from_iter((0..qemu_plugin_tb_n_insns(tb)).map(|index| {
            let instruction = qemu_plugin_tb_get_insn(tb, index);
            let mut bytes = [0; LONGEST_INSTRUCTION];
            let len = qemu_plugin_insn_data(instruction, bytes.as_mut_ptr(), bytes.len());
            let address = qemu_plugin_insn_vaddr(instruction);
            let (len, kind) = (len as u8, kind(&bytes[..len]));
            (instruction, Instruction { address, len, kind })
        }))
    }
}

/// A reset drops all translated code, and takes place before `tb` runs.
///
/// # Safety
///
/// QEMU is translating `tb`.
unsafe extern "C" fn await_marker(tb: Opaque, _: Opaque) {
    // SAFETY: By the safety requirement, and the id is ours.
    unsafe {
        if instructions(tb)
            .iter()
            .any(|it| it.1.kind == Kind::Nop(BEGIN))
        {
            qemu_plugin_reset(installed().0, start_watching, null());
        }
    }
}

extern "C" fn start_watching(_: Opaque) {
    // SAFETY: The id is ours.
    unsafe {
        qemu_plugin_register_vcpu_tb_trans_cb(installed().0, watch, null());
        qemu_plugin_register_vcpu_discon_cb(installed().0, INTERRUPTS, interrupted, null());
    }
}

/// Whole blocks cannot be counted, as QEMU leaves one at an MMIO access and runs the rest as another.
///
/// # Safety
///
/// QEMU is translating `tb`.
unsafe extern "C" fn watch(tb: Opaque, _: Opaque) {
    // SAFETY: By the safety requirement. `ran` gets an `Instruction` that is never freed.
    unsafe {
        for (raw, instruction) in instructions(tb) {
            let before =
                |call, data| qemu_plugin_register_vcpu_insn_exec_cb(raw, call, NO_REGISTERS, data);
            let after = |call, which| {
                qemu_plugin_register_vcpu_mem_cb(raw, call, NO_REGISTERS, which, null())
            };
            if instruction.address >= KERNEL_START {
                before(
                    ran,
                    Box::into_raw(Box::new(instruction)).cast_const().cast(),
                );
                match instruction.kind {
                    Kind::Atomic => after(changed_atomically, WRITES),
                    _ => after(accessed, READS_AND_WRITES),
                }
            }
            if let Kind::Nop(marker @ (BEGIN | END | REACHED)) = instruction.kind {
                before(marked, marker as usize as Opaque);
            }
        }
    }
}

/// # Safety
///
/// `instruction` is an `Instruction` that is never freed.
unsafe extern "C" fn ran(cpu: u32, instruction: Opaque) {
    // SAFETY: By the safety requirement.
    with_window(|window| window.run(cpu, unsafe { *instruction.cast() }));
}

extern "C" fn interrupted(cpu: u32, _kind: c_int, from: u64, _to: u64, _: Opaque) {
    with_window(|window| window.interrupt(cpu, from));
}

extern "C" fn changed_atomically(cpu: u32, _access: u32, address: u64, _: Opaque) {
    with_window(|window| window.atomic(cpu, address));
}

/// # Safety
///
/// The guest has just made `access` at `address`.
unsafe extern "C" fn accessed(cpu: u32, access: u32, address: u64, _: Opaque) {
    // SAFETY: By the safety requirement. The result lasts until this returns.
    let is_io = || unsafe {
        let place = qemu_plugin_get_hwaddr(access, address);
        !place.is_null() && qemu_plugin_hwaddr_is_io(place)
    };
    if IS_OPEN.load(Relaxed) && is_io() {
        with_window(|window| window.mmio(cpu));
    }
}

extern "C" fn marked(cpu: u32, marker: Opaque) {
    if marker as u32 == REACHED {
        return with_window(|window| window.reached(cpu));
    }
    let next = (marker as u32 == BEGIN).then(|| Window::new(&DRIVERS));
    IS_OPEN.store(next.is_some(), Relaxed);
    let closed = std::mem::replace(&mut *WINDOW.lock().expect("a panic aborts"), next);
    if let Some(Window { calls, .. }) = closed {
        let (line, path) = (format!("{calls:?}\n"), installed().1.join("windows"));
        let file = File::options().create(true).append(true).open(path);
        let written = file.and_then(|mut file| file.write_all(line.as_bytes()));
        written.expect("the folder can be written");
    }
}
