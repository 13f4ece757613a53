// SPDX-License-Identifier: GPL-2.0

//! Faults that a card can be told to have.

use anyhow::{bail, Context, Error, Result};
use prm::{
    cmd::{Opcode, Status},
    infinihost::ErrorType,
    mlx5,
};
use std::{
    str::FromStr,
    time::{Duration, Instant},
};

/// Past the drivers' default time-out of 60 s.
const LATE: Duration = Duration::from_secs(65);
/// More than any frame has.
const TOO_LONG: u32 = 1 << 16;

/// Each kind of fault, and what it does.
pub const KINDS: [(&str, &str); 26] = [
    (
        "fail:OPCODE[#N][=STATUS]",
        "The command does nothing, and fails",
    ),
    (
        "empty:OPCODE[#N]",
        "The command does nothing and writes no reply, but succeeds",
    ),
    ("hang:OPCODE[#N]", "The command never ends"),
    (
        "stuck:OPCODE[#N]",
        "The command never ends, and keeps the go bit",
    ),
    (
        "late:OPCODE[#N][=MS]",
        "The command runs and ends after 65 s, or MS",
    ),
    (
        "busy:OPCODE[#N]=MS",
        "The firmware keeps the go bit for MS, then runs the command",
    ),
    (
        "garbage:OPCODE[#N]",
        "Up to four bytes of the command's reply are wrong",
    ),
    (
        "random-events=N",
        "So many random entries reach the command EQ",
    ),
    (
        "random-completions=N",
        "So many random entries reach the CQs",
    ),
    ("drop-msix", "MSI-X interrupts are lost"),
    ("drop-intx", "INTx interrupts are lost"),
    ("empty-interrupt", "Each armed EQ interrupts, with no event"),
    ("drop-doorbells", "Writes to the UARs are lost"),
    (
        "bad-length[=BYTES]",
        "The next frame received has a length of 65536, or BYTES, in its CQE",
    ),
    (
        "stall-sends",
        "The Ethernet rings that exist now send nothing more",
    ),
    (
        "catastrophic[=TYPE]",
        "The error buffer fills, and the card stops until it is reset",
    ),
    (
        "firmware-assert",
        "mlx5 firmware reports a syndrome, and goes on",
    ),
    ("stall-health", "mlx5 firmware's health counter stops"),
    (
        "nic-disabled",
        "mlx5's interface state reads DISABLED until a reset",
    ),
    ("overheat", "A ConnectX warns that it is too hot"),
    ("bad-cable=PORT", "A ConnectX reports a bad cable"),
    (
        "unsupported-cable",
        "A ConnectX reports a cable that it cannot use",
    ),
    ("vanish", "Every read gives ones"),
    ("dead-reset", "The card vanishes at its next reset"),
    ("owned", "ConnectX's ownership word is taken"),
    ("clear", "Removes every fault that is still set"),
];

/// How a fault names its command.
pub const TARGETS: &str = "
OPCODE is a command's name, or `any`. The fault strikes the Nth such command from
when it is set: the next one if there is no #N, and every one with #all.
";

/// What happens to a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// It does nothing, and ends with this status.
    Fail(u8),
    /// It never ends.
    Hang,
    /// It never ends, and keeps the go bit even if it was to end with an event.
    Stuck,
    /// It runs and ends after this long.
    Late(Duration),
    /// The same, and until then it keeps the go bit even if it is to end with an event.
    Busy(Duration),
    /// It runs, and a few bytes of its reply are wrong.
    Garbage,
}

/// A fault that waits for a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Trigger {
    pub effect: Effect,
    /// The command's name, in whichever family has it; `None` for any.
    pub opcode: Option<&'static str>,
    /// Which match it strikes, counted from 1; `None` for all.
    pub nth: Option<u32>,
}

/// What a ConnectX reports once, and then goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Warning {
    Overheat,
    BadCable(u8),
    UnsupportedCable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Command(Trigger),
    DropMsix,
    DropIntx,
    DropDoorbells,
    BadLength(u32),
    StallSends,
    EmptyInterrupt,
    Catastrophic(ErrorType),
    FirmwareAssert,
    StallHealth,
    NicDisabled,
    Warning(Warning),
    Vanish,
    DeadReset,
    Owned,
    RandomEvents(u32),
    RandomCompletions(u32),
    Clear,
}

/// Each name of a command in any family, with the name that a [`Trigger`] keeps.
fn commands() -> impl Iterator<Item = (&'static str, &'static str)> {
    let hcr = Opcode::ALL.iter().filter_map(|opcode| opcode.name());
    let queued = mlx5::Opcode::ALL.iter().filter_map(|opcode| opcode.name());
    let aliases = Opcode::ALL
        .iter()
        .filter_map(|opcode| Some((opcode.connectx_name()?, opcode.name()?)));
    hcr.chain(queued).map(|name| (name, name)).chain(aliases)
}

/// Each status of any family that is a failure.
fn failures() -> impl Iterator<Item = (&'static str, u8)> {
    let hcr = Status::ALL
        .iter()
        .filter_map(|status| Some((status.name()?, status.0)));
    let queued = mlx5::Status::ALL
        .iter()
        .filter_map(|status| Some((status.name()?, status.0)));
    hcr.chain(queued)
        .filter(|&(_, status)| status != Status::OK.0)
}

fn by_name<T>(what: &str, all: impl Iterator<Item = (&'static str, T)>, name: &str) -> Result<T> {
    let mut names = Vec::new();
    for (known, value) in all {
        if known.eq_ignore_ascii_case(name) {
            return Ok(value);
        }
        if !names.contains(&known) {
            names.push(known);
        }
    }
    bail!(
        "unknown {what} `{name}`: the choices are {}",
        names.join(", ")
    )
}

impl FromStr for Fault {
    type Err = Error;

    fn from_str(spec: &str) -> Result<Self> {
        let count = |text: &str| {
            text.parse()
                .with_context(|| format!("`{text}` in `{spec}` is not a count"))
        };
        let time = |text: &str| {
            text.parse()
                .map(|ms: u32| Duration::from_millis(ms.into()))
                .with_context(|| format!("`{text}` in `{spec}` is not milliseconds"))
        };
        match spec.split_once('=') {
            Some(("bad-cable", "1")) => return Ok(Self::Warning(Warning::BadCable(1))),
            Some(("bad-cable", "2")) => return Ok(Self::Warning(Warning::BadCable(2))),
            Some(("bad-cable", text)) => bail!("`{text}` in `{spec}` must be port 1 or 2"),
            Some(("catastrophic", name)) => {
                let types = ErrorType::ALL.iter();
                let types = types.filter_map(|&kind| Some((kind.name()?, kind)));
                return by_name("type", types, name).map(Self::Catastrophic);
            }
            Some(("bad-length", text)) => return count(text).map(Self::BadLength),
            Some(("random-events", text)) => return count(text).map(Self::RandomEvents),
            Some(("random-completions", text)) => return count(text).map(Self::RandomCompletions),
            _ => {}
        }
        let (kind, target) = match (spec, spec.split_once(':')) {
            ("drop-msix", _) => return Ok(Self::DropMsix),
            ("drop-intx", _) => return Ok(Self::DropIntx),
            ("drop-doorbells", _) => return Ok(Self::DropDoorbells),
            ("bad-length", _) => return Ok(Self::BadLength(TOO_LONG)),
            ("stall-sends", _) => return Ok(Self::StallSends),
            ("empty-interrupt", _) => return Ok(Self::EmptyInterrupt),
            ("catastrophic", _) => return Ok(Self::Catastrophic(ErrorType::INTERNAL)),
            ("firmware-assert", _) => return Ok(Self::FirmwareAssert),
            ("stall-health", _) => return Ok(Self::StallHealth),
            ("nic-disabled", _) => return Ok(Self::NicDisabled),
            ("overheat", _) => return Ok(Self::Warning(Warning::Overheat)),
            ("unsupported-cable", _) => return Ok(Self::Warning(Warning::UnsupportedCable)),
            ("vanish", _) => return Ok(Self::Vanish),
            ("dead-reset", _) => return Ok(Self::DeadReset),
            ("owned", _) => return Ok(Self::Owned),
            ("clear", _) => return Ok(Self::Clear),
            (_, parts) => parts.unwrap_or_default(),
        };
        let (target, value) = target
            .split_once('=')
            .map_or((target, None), |(t, v)| (t, Some(v)));
        let effect = match (kind, value) {
            ("fail", None) => Effect::Fail(Status::INTERNAL_ERR.0),
            ("fail", Some(status)) => Effect::Fail(by_name("status", failures(), status)?),
            ("empty", None) => Effect::Fail(Status::OK.0),
            ("hang", None) => Effect::Hang,
            ("garbage", None) => Effect::Garbage,
            ("stuck", None) => Effect::Stuck,
            ("late", None) => Effect::Late(LATE),
            ("late", Some(ms)) => Effect::Late(time(ms)?),
            ("busy", Some(ms)) => Effect::Busy(time(ms)?),
            _ => bail!(
                "unknown fault `{spec}`: the choices are {}",
                KINDS.map(|kind| kind.0).join(", ")
            ),
        };
        let (name, nth) = target.split_once('#').unwrap_or((target, "1"));
        let nth = match (nth, nth.parse()) {
            ("all", _) => None,
            (_, Ok(nth @ 1..)) => Some(nth),
            _ => bail!("`{nth}` in `{spec}` must be a number from 1 up, or `all`"),
        };
        let opcode = match name {
            "any" => None,
            _ => Some(by_name("opcode", commands(), name)?),
        };
        Ok(Self::Command(Trigger {
            effect,
            opcode,
            nth,
        }))
    }
}

/// The faults that a card has now. They outlast a reset.
#[derive(Default)]
pub struct Faults {
    pub triggers: Vec<Trigger>,
    pub drop_msix: bool,
    pub drop_intx: bool,
    pub drop_doorbells: bool,
    pub bad_length: Option<u32>,
    pub firmware_assert: bool,
    pub health_stalled_at: Option<Instant>,
    pub vanished: bool,
    pub dead_reset: bool,
    pub random_events: u32,
    pub random_completions: u32,
}

impl Faults {
    /// Counts a command against every trigger, and gives the effect of the first that strikes.
    pub fn strike(&mut self, opcode: &str) -> Option<Effect> {
        let mut effect = None;
        self.triggers.retain_mut(|trigger| {
            if trigger.opcode.is_some_and(|wanted| wanted != opcode) {
                return true;
            }
            trigger.nth = trigger.nth.map(|nth| nth.saturating_sub(1));
            if matches!(trigger.nth, None | Some(0)) {
                effect.get_or_insert(trigger.effect);
            }
            trigger.nth != Some(0)
        });
        effect
    }
}
