// SPDX-License-Identifier: GPL-2.0

//! Owns the commands in flight, in any family: each is counted, waits its time or meets a fault,
//! and has its outcome checked for a violation.

use super::{
    function::{monitor::Monitor, Function},
    mlx5,
    outcome::{check_reserved, Outcome, Refusal},
    reserved,
};
use crate::{fault::Effect, stats::Rule};
use prm::{
    cmd::{Hcr, Status},
    Layout,
};
use std::time::{Duration, Instant};

pub enum Command {
    Hcr(Hcr),
    Queued(mlx5::Queued),
}

impl Command {
    /// The name that faults know it by.
    fn name(&self) -> String {
        match self {
            Self::Hcr(command) => command.control.opcode.to_string(),
            Self::Queued(command) => command.name(),
        }
    }
}

struct InFlight {
    command: Command,
    /// `None` if it never ends.
    due: Option<Instant>,
    effect: Option<Effect>,
}

#[derive(Default)]
pub struct Commands {
    /// In the order of posting.
    in_flight: Vec<InFlight>,
}

impl Commands {
    pub fn next_due(&self) -> Option<Instant> {
        self.in_flight
            .iter()
            .filter_map(|command| command.due)
            .min()
    }

    /// Forgets the commands in flight, which then never end.
    pub fn abandon(&mut self) {
        self.in_flight.clear();
    }

    pub fn in_flight(&self) -> impl Iterator<Item = &Command> {
        self.in_flight.iter().map(|flying| &flying.command)
    }

    /// Puts a command in flight for up to `longest_us`, and gives the fault that strikes it.
    pub fn schedule(
        &mut self,
        function: &mut Function,
        command: Command,
        longest_us: u32,
    ) -> Option<Effect> {
        let usual = Duration::from_micros(function.random.u32(0..=longest_us).into());
        let name = command.name();
        let effect = function.faults.strike(&name);
        let delay = match effect {
            None | Some(Effect::Fail(_) | Effect::Garbage) => Some(usual),
            Some(Effect::Late(delay) | Effect::Busy(delay)) => Some(delay),
            Some(Effect::Hang | Effect::Stuck) => None,
        };
        if let Some(effect) = effect {
            log!(
                "card{}: fault: {effect:?} strikes {name}",
                function.monitor.index
            );
            function.monitor.stats.faults_injected += 1;
            function.monitor.faulted = true;
        }
        self.in_flight.push(InFlight {
            command,
            due: delay.map(|delay| function.now + delay),
            effect,
        });
        function.monitor.stats.max_in_flight = function
            .monitor
            .stats
            .max_in_flight
            .max(self.in_flight.len());
        effect
    }

    /// Takes the command that has been due the longest, with the fault that struck it.
    pub fn take_due(&mut self, function: &mut Function) -> Option<(Command, Option<Effect>)> {
        let due = self.next_due().filter(|&due| due <= function.now)?;
        let in_flight = &mut self.in_flight;
        let place = in_flight
            .iter()
            .position(|command| command.due == Some(due))
            .unwrap_or(0);
        let InFlight {
            command, effect, ..
        } = in_flight.remove(place);
        function.monitor.stats.out_of_order += u64::from(place > 0);
        Some((command, effect))
    }
}

/// Counts a command that has been posted, and says whether the card can take one.
pub fn admit(function: &mut Function, name: &str) -> bool {
    *function
        .monitor
        .stats
        .commands
        .entry(name.into())
        .or_default() += 1;
    if function.health.catastrophic {
        return false;
    }
    let (rule, detail) = if function.now < function.ready_at {
        (Rule::AfterReset, "the card is still in reset")
    } else if !function.config.enabled() {
        (
            Rule::PciDisabled,
            "the BARs are unset, or bus mastering is off",
        )
    } else {
        return true;
    };
    function.monitor.violation(rule, Some(name), detail.into());
    false
}

/// Records what the driver did wrong in the command `name`, and gives its status.
pub fn judge(function: &mut Function, name: &str, outcome: Outcome) -> u8 {
    let Refusal { status, violation } = outcome.err().unwrap_or(Status::OK.into());
    if let Some((rule, detail)) = violation {
        function.monitor.blame(rule, name, detail);
    }
    function.note_stray_dma(Some(name));
    status
}

/// Decodes a structure that the driver wrote, in which no bit may be set that is reserved on this
/// chip.
pub fn parse<L: Layout>(function: &Function, bytes: &[u8]) -> Outcome<L> {
    let value = L::decode(bytes);
    if function.monitor.log_commands {
        log!("card{}:   in {value:x?}", function.monitor.index);
    }
    let known = reserved::encode_for(function.profile.chip, &value);
    check_reserved(bytes, known.as_ref())?;
    Ok(value)
}

/// Encodes a structure for the driver.
pub fn output<L: Layout>(monitor: &Monitor, value: L) -> L::Bytes {
    if monitor.log_commands {
        log!("card{}:   out {value:x?}", monitor.index);
    }
    value.encode()
}
