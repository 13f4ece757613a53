// SPDX-License-Identifier: GPL-2.0

//! Mostly valid verbs with spoilt arguments, from several threads that share a context.
//!
//! Whether a spoilt call fails is the driver's choice. The kernel's checkers and the model judge
//! the run; this program checks only what it is shown.

mod honest;

use crate::Options;
use anyhow::{ensure, Context, Result};
use honest::{Call, Kind, Objects, Verb, ARENA};
use rustix::mm::{mmap_anonymous, munmap, MapFlags, MprotectFlags, ProtFlags};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;
use verbs::page_size;
use verbs::uverbs::{device_node, Dialect, Plain, Uverbs};

const THREADS: u64 = 4;
/// The calls after which a context is closed with all that it has.
const CALLS_PER_CONTEXT: u64 = 1000;
/// What a reply's buffer holds before the call.
const UNTOUCHED: u8 = 0xa5;

struct User {
    device: Uverbs,
    objects: Mutex<Objects>,
}

/// Maps [`ARENA`], with nothing after it.
fn map_arena() -> Result<()> {
    let (start, length) = (ARENA.start as *mut _, (ARENA.end - ARENA.start) as usize);
    let flags = MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE;
    // SAFETY: The call fails if anything is there, and only the kernel and the card use the memory.
    unsafe {
        mmap_anonymous(
            start,
            length + page_size(),
            ProtFlags::READ | ProtFlags::WRITE,
            flags,
        )?;
        Ok(munmap(start.byte_add(length), page_size())?)
    }
}

/// Changes a byte or a word to a value at which checks tend to go wrong.
fn spoil(bytes: &mut [u8]) {
    let Some(words) = bytes.len().checked_div(4).filter(|&words| words > 0) else {
        return;
    };
    let word = &mut bytes[fastrand::usize(..words) * 4..][..4];
    let (old, power) = (u32::from_prefix(word), 1u32 << fastrand::u32(..32));
    let new = match fastrand::u8(..8) {
        0 => {
            return word[fastrand::usize(..4)] =
                [31, 32, 255, fastrand::u8(..)][fastrand::usize(..4)]
        }
        1 => power,
        2 => power - 1,
        3 => old ^ power,
        4 => old.wrapping_add_signed(fastrand::i32(-4..=4)),
        5 => fastrand::u32(..8),
        6 => u32::MAX,
        _ => fastrand::u32(..),
    };
    word.copy_from_slice(new.bytes());
}

impl From<Uverbs> for User {
    fn from(device: Uverbs) -> Self {
        let objects = Mutex::default();
        Self { device, objects }
    }
}

impl User {
    fn open(options: &Options) -> Result<Self> {
        Uverbs::open(&device_node(&options.device)?).map(Self::from)
    }

    fn objects(&self) -> std::sync::MutexGuard<'_, Objects> {
        self.objects.lock().expect("no holder panics")
    }

    fn call(&self, verb: Verb) -> Option<Call> {
        self.objects().call(verb, self.device.dialect)
    }

    fn write(&self, call: &Call, reply_address: u64) -> io::Result<()> {
        let mut body = [&call.request[..], &call.driver_data].concat();
        if call.reply[0] > 0 {
            body[..8].copy_from_slice(reply_address.bytes());
        }
        let room = call.reply[0] + call.reply[1];
        self.device.write_legacy(call.command, &body, room)
    }

    /// Gives the call's own result. The outer error is a reply that shows too much.
    fn send(&self, verb: Verb, call: &Call) -> Result<io::Result<()>> {
        let mut reply = vec![UNTOUCHED; call.reply[0] + call.reply[1]];
        let result = self.write(call, reply.as_mut_ptr() as u64);
        let (core, driver) = reply.split_at(call.reply[0]);
        // No reply of the driver's here has more than a number.
        let blank = |byte: &u8| [0, UNTOUCHED].contains(byte);
        ensure!(
            driver.iter().skip(4).all(blank),
            "{verb:?} replied {driver:02x?}"
        );
        if result.is_ok() {
            self.objects().learn(verb, call.subject, core, driver);
        }
        Ok(result)
    }

    fn honestly(&self, verb: Verb) -> Result<()> {
        let call = self
            .call(verb)
            .with_context(|| format!("{verb:?} lacks an object"))?;
        self.send(verb, &call)?.with_context(|| format!("{verb:?}"))
    }

    /// Only the context's own doorbell pages, and the clock for reading, may be mapped.
    fn map(&self) -> Result<bool> {
        let near = match self.device.dialect {
            // The upper byte says what is mapped.
            Dialect::Mlx5 => (fastrand::u64(..9) << 8) | fastrand::u64(..2),
            _ => fastrand::u64(..5),
        };
        let first = [near, 1 << fastrand::u32(..51)][usize::from(fastrand::u8(..4) == 0)];
        let pages = 1 + usize::from(fastrand::u8(..4) == 0);
        let rights = ProtFlags::from_bits_truncate(fastrand::u32(1..8));
        let then = fastrand::bool().then_some(MprotectFlags::WRITE);
        let mapped = self.device.try_map(first, pages, rights, then).is_ok();
        let reads = (rights, then) == (ProtFlags::READ, None);
        let allowed = pages == 1
            && match self.device.dialect {
                // InfiniHost has one page, whatever the offset.
                Dialect::Tavor | Dialect::MemFree => true,
                Dialect::Mlx4 => first < 2 || (first == 3 && reads),
                Dialect::Mlx5 => {
                    matches!(first, 0 | 0x200 | 0x300) || (matches!(first, 0x500 | 0x700) && reads)
                }
            };
        ensure!(
            allowed || !mapped,
            "mapped {pages} pages at {first}, {rights:?}, then {then:?}"
        );
        Ok(mapped)
    }

    /// Makes one call. Returns whether it succeeded.
    fn step(&self, verbs: &[Verb]) -> Result<bool> {
        if fastrand::u8(..20) == 0 {
            return self.map();
        }
        let (verb, mut call) = loop {
            let verb = verbs[fastrand::usize(..verbs.len())];
            // Objects must outnumber their destructions to become many.
            let wanted = !matches!(verb, Verb::Destroy(_)) || fastrand::bool();
            if let Some(call) = self.call(verb).filter(|_| wanted) {
                break (verb, call);
            }
        };
        match fastrand::u8(..20) {
            0..4 => spoil(&mut call.driver_data),
            4..7 => spoil(&mut call.request),
            7 => call
                .driver_data
                .resize(fastrand::usize(..12) * 4, fastrand::u8(..2)),
            8 if call.reply[0] > 0 => call.reply[1] = fastrand::usize(..8) * 4,
            9 if matches!(verb, Verb::Create(_)) => {
                return Ok(self.write_off_the_end(&call).is_ok())
            }
            _ => {}
        }
        Ok(self.send(verb, &call)?.is_ok())
    }

    /// Sends a call whose reply lacks memory for its last word.
    fn write_off_the_end(&self, call: &Call) -> io::Result<()> {
        self.write(call, ARENA.end + 4 - (call.reply[0] + call.reply[1]) as u64)
    }
}

pub fn calls(options: &Options) -> Result<()> {
    map_arena()?;
    let (mut made, mut succeeded) = (0, 0);
    while made < options.rounds {
        let user = &User::open(options)?;
        let verbs = &Verb::all(user.device.dialect);
        let each = (options.rounds - made)
            .min(CALLS_PER_CONTEXT)
            .div_ceil(THREADS);
        let work = |seed| {
            fastrand::seed(seed);
            (0..each)
                .map(|_| user.step(verbs).map(u64::from))
                .sum::<Result<u64>>()
        };
        succeeded += std::thread::scope(|scope| {
            let seeds = (0..THREADS).map(|_| fastrand::u64(..));
            let threads = Vec::from_iter(seeds.map(|seed| scope.spawn(move || work(seed))));
            let counts = threads
                .into_iter()
                .map(|thread| thread.join().expect("no worker panics"));
            counts.sum::<Result<u64>>()
        })?;
        made += each * THREADS;
    }
    println!("{made} calls, of which {succeeded} succeeded");
    ensure!(succeeded * 4 > made, "too few calls got past the checks");
    Ok(())
}

/// Writing a number here makes that allocation of the thread's fail. Reading gives how far off it is.
pub const FAIL_NTH: &str = "/proc/thread-self/fail-nth";

/// Each verb once, with valid arguments.
pub fn every_verb(options: &Options) -> Result<()> {
    map_arena()?;
    let node = device_node(&options.device)?;
    // The file stays open, as opening it again would allocate.
    let arm = |nth: u32| -> io::Result<File> {
        let file = File::options().read(true).write(true).open(FAIL_NTH)?;
        file.write_all_at(nth.to_string().as_bytes(), 0)?;
        Ok(file)
    };
    let counter = options.fail_nth.map(arm).transpose()?;
    let result = Uverbs::open(&node).map(User::from).and_then(|user| {
        let mut verbs = Verb::all(user.device.dialect).into_iter();
        verbs.try_for_each(|verb| user.honestly(verb))
    });
    if let Some(counter) = counter {
        let mut left = [0; 16];
        let length = counter.read_at(&mut left, 0)?;
        counter.write_all_at(b"0", 0)?;
        print!("{}", String::from_utf8_lossy(&left[..length]));
    }
    result
}

/// Each kind of object is made, and then its reply cannot be written.
pub fn bad_replies(options: &Options) -> Result<()> {
    map_arena()?;
    let user = User::open(options)?;
    let makes = |verb: &Verb| matches!(verb, Verb::Create(_) | Verb::CreateXrcSrq);
    for verb in Verb::all(user.device.dialect).into_iter().filter(makes) {
        let call = user.call(verb).context("an object is missing")?;
        let errno = user
            .write_off_the_end(&call)
            .map_err(|error| error.raw_os_error());
        let fault = rustix::io::Errno::FAULT.raw_os_error();
        ensure!(errno == Err(Some(fault)), "{verb:?} gave {errno:?}");
        user.honestly(verb)?;
    }
    Ok(())
}

/// Regions and queues are made until the limit of locked memory refuses them.
pub fn locked_memory(options: &Options) -> Result<()> {
    let limit = crate::proc_number("/proc/self/limits", "Max locked memory")? / 1024;
    map_arena()?;
    let user = User::open(options)?;
    [Kind::Pd, Kind::Mr, Kind::Cq]
        .into_iter()
        .try_for_each(|kind| user.honestly(Verb::Create(kind)))?;
    let kinds = [Kind::Mr, Kind::Cq, Kind::Qp, Kind::Srq]
        .into_iter()
        .cycle();
    // Each region takes at least four pages, so this asks for well over the limit.
    let refused = kinds
        .take(limit as usize / 2)
        .filter(|&kind| user.honestly(Verb::Create(kind)).is_err());
    let (refused, pinned) = (
        refused.count(),
        crate::proc_number("/proc/self/status", "VmPin:")?,
    );
    ensure!(
        refused > 0 && (limit / 2..=limit).contains(&pinned),
        "{refused} calls were refused, and {pinned} of {limit} KiB are pinned"
    );
    Ok(())
}
