// SPDX-License-Identifier: GPL-2.0

//! Owns the result of a command: its status, and the rule that the driver broke, if any.

use crate::{fault::Effect, memory::Denied, stats::Rule};
use prm::cmd::Status;

/// Why a command failed.
pub struct Refusal {
    pub status: u8,
    /// What the driver did wrong. A process can cause the other failures.
    pub violation: Option<(Rule, String)>,
}

pub type Outcome<T = ()> = Result<T, Refusal>;

impl Refusal {
    pub fn new(rule: Rule, status: u8, detail: String) -> Self {
        Self {
            status,
            violation: Some((rule, detail)),
        }
    }

    /// A failure that is not the driver's fault.
    pub fn blameless(status: u8) -> Self {
        Self {
            status,
            violation: None,
        }
    }
}

/// What a fault makes of a command before it runs.
pub fn struck(effect: Option<Effect>) -> Outcome {
    match effect {
        Some(Effect::Fail(status)) => Err(Refusal::blameless(status)),
        _ => Ok(()),
    }
}

impl From<Status> for Refusal {
    fn from(status: Status) -> Self {
        Self::blameless(status.0)
    }
}

impl From<Denied> for Refusal {
    fn from(_: Denied) -> Self {
        Status::INTERNAL_ERR.into()
    }
}

/// Fails the command with a violation unless the condition holds. A bare status is one of
/// [`Status`], most of which mlx5 numbers alike.
macro_rules! require {
    ($condition:expr, $rule:ident, $status:ident, $($detail:tt)*) => {
        require!($condition, $rule, prm::cmd::Status::$status, $($detail)*)
    };
    ($condition:expr, $rule:ident, $status:expr, $($detail:tt)*) => {
        match $condition {
            true => {}
            false => return Err($crate::card::outcome::Refusal::new(
                $crate::stats::Rule::$rule,
                $status.0,
                format!($($detail)*),
            )),
        }
    };
}
pub(super) use require;

pub fn unknown_command() -> Refusal {
    Refusal::new(
        Rule::UnknownCommand,
        Status::BAD_OP.0,
        "this firmware has no such command".into(),
    )
}

/// The failure of a command that names an object which the card does not own.
pub fn not_owned(kind: &str, number: u32) -> Refusal {
    Refusal::new(
        Rule::ObjectState,
        Status::BAD_RES_STATE.0,
        format!("the card does not own {kind} {number:#x}"),
    )
}

/// Fails if `given` has a bit that `known` lacks.
pub fn check_reserved(given: &[u8], known: &[u8]) -> Outcome {
    for (word, (given, known)) in given.chunks(4).zip(known.chunks(4)).enumerate() {
        let extra = given
            .iter()
            .zip(known)
            .fold(0, |bits, (a, b)| (bits << 8) | u32::from(a ^ b));
        require!(
            extra == 0,
            ReservedField,
            BAD_PARAM,
            "bits {extra:#010x} of the word at {:#x}",
            4 * word
        );
    }
    Ok(())
}
