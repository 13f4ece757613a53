// SPDX-License-Identifier: GPL-2.0

//! Faults that a card can be told to have.

use anyhow::{bail, Context, Error, Result};
use prm::cmd::{Opcode, Status};
use std::{fmt::Display, str::FromStr, time::Duration};

/// Past the drivers' default time-out of 60 s.
const LATE: Duration = Duration::from_secs(65);

const CHOICES: &str = "fail:OPCODE[#N][=STATUS], hang:OPCODE[#N], stuck:OPCODE[#N], \
    late:OPCODE[#N][=MS], drop-msix, drop-intx, drop-doorbells, catastrophic, vanish, dead-reset, clear";

/// What ConnectX calls the commands that [`Opcode`] names as InfiniHost does.
pub const CONNECTX_NAMES: &[(&str, Opcode)] = &[
    ("QUERY_DEV_CAP", Opcode::QUERY_DEV_LIM),
    ("INIT_PORT", Opcode::INIT_IB),
    ("CLOSE_PORT", Opcode::CLOSE_IB),
    ("SET_PORT", Opcode::SET_IB),
    ("MODIFY_CQ", Opcode::RESIZE_CQ),
];

/// What happens to a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// It does nothing, and ends with this status.
    Fail(Status),
    /// It never ends.
    Hang,
    /// It never ends, and keeps the go bit even if it was to end with an event.
    Stuck,
    /// It runs and ends after this long.
    Late(Duration),
}

/// A fault that waits for a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Trigger {
    pub effect: Effect,
    /// `None` for any.
    pub opcode: Option<Opcode>,
    /// Which match it strikes, counted from 1; `None` for all.
    pub nth: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Command(Trigger),
    DropMsix,
    DropIntx,
    DropDoorbells,
    Catastrophic,
    Vanish,
    DeadReset,
    Clear,
}

fn by_name<T: Copy + Display>(what: &str, all: &[T], name: &str) -> Result<T> {
    let found = all
        .iter()
        .find(|code| code.to_string().eq_ignore_ascii_case(name));
    found.copied().with_context(|| {
        let names = Vec::from_iter(all.iter().map(T::to_string));
        format!(
            "unknown {what} `{name}`: the choices are {}",
            names.join(", ")
        )
    })
}

impl FromStr for Fault {
    type Err = Error;

    fn from_str(spec: &str) -> Result<Self> {
        let (kind, target) = match (spec, spec.split_once(':')) {
            ("drop-msix", _) => return Ok(Self::DropMsix),
            ("drop-intx", _) => return Ok(Self::DropIntx),
            ("drop-doorbells", _) => return Ok(Self::DropDoorbells),
            ("catastrophic", _) => return Ok(Self::Catastrophic),
            ("vanish", _) => return Ok(Self::Vanish),
            ("dead-reset", _) => return Ok(Self::DeadReset),
            ("clear", _) => return Ok(Self::Clear),
            (_, parts) => parts.unwrap_or_default(),
        };
        let (target, value) = target
            .split_once('=')
            .map_or((target, None), |(t, v)| (t, Some(v)));
        let effect = match (kind, value) {
            ("fail", None) => Effect::Fail(Status::INTERNAL_ERR),
            ("fail", Some(status)) => Effect::Fail(by_name("status", &Status::ALL[1..], status)?),
            ("hang", None) => Effect::Hang,
            ("stuck", None) => Effect::Stuck,
            ("late", None) => Effect::Late(LATE),
            ("late", Some(ms)) => {
                let ms: u32 = ms
                    .parse()
                    .with_context(|| format!("`{ms}` in `{spec}` is not milliseconds"))?;
                Effect::Late(Duration::from_millis(ms.into()))
            }
            _ => bail!("unknown fault `{spec}`: the choices are {CHOICES}"),
        };
        let (name, nth) = target.split_once('#').unwrap_or((target, "1"));
        let nth = match (nth, nth.parse()) {
            ("all", _) => None,
            (_, Ok(nth @ 1..)) => Some(nth),
            _ => bail!("`{nth}` in `{spec}` must be a number from 1 up, or `all`"),
        };
        let opcode = match CONNECTX_NAMES
            .iter()
            .find(|(alias, _)| alias.eq_ignore_ascii_case(name))
        {
            Some(&(_, opcode)) => Some(opcode),
            None if name == "any" => None,
            None => Some(by_name("opcode", Opcode::ALL, name)?),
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
    pub vanished: bool,
    pub dead_reset: bool,
}

impl Faults {
    /// Counts a command against every trigger, and gives the effect of the first that strikes.
    pub fn strike(&mut self, opcode: Opcode) -> Option<Effect> {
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
