// SPDX-License-Identifier: GPL-2.0

//! Owns a card's statistics, and decides which of a driver's mistakes count as violations.

use crate::stats::{Rule, Stats, Violation, MAX_VIOLATIONS};
/// Counts what a driver does, and keeps its violations.
pub struct Monitor {
    /// The card's number in the log.
    pub index: usize,
    pub log_commands: bool,
    pub stats: Stats,
    /// Firmware has given the driver corrupt data, so what the driver does next is no violation.
    pub misled: bool,
    /// A fault has struck since the reset, so the driver cannot be blamed for what it leaves behind.
    pub faulted: bool,
}

impl Monitor {
    pub fn new(index: usize, name: &str, log_commands: bool) -> Self {
        Self {
            index,
            log_commands,
            stats: Stats {
                name: name.into(),
                ..Default::default()
            },
            misled: false,
            faulted: false,
        }
    }

    /// Holds the driver to every rule again.
    pub fn restart(&mut self) {
        (self.misled, self.faulted) = (false, false);
    }

    /// Counts a fault that has struck a QP. The driver is held to every rule all the same.
    pub fn count_fault(&mut self, what: &str, qpn: u32) {
        log!("card{}: fault: {what} strikes QP {qpn:#x}", self.index);
        self.stats.faults_injected += 1;
    }

    pub fn violation(&mut self, rule: Rule, command: Option<&str>, detail: String) {
        if self.misled {
            log!("card{}: after a lie: {rule:?}: {detail}", self.index);
        } else if self.stats.violations.len() < MAX_VIOLATIONS {
            let opcode = command.unwrap_or_default().to_owned();
            log!("card{}: violation: {rule:?} {opcode}: {detail}", self.index);
            self.stats.violations.push(Violation {
                rule,
                opcode,
                detail,
            });
        }
    }

    /// Records a command's violation, unless it follows from a command that a fault made fail.
    pub fn blame(&mut self, rule: Rule, name: &str, detail: String) {
        let consequence = matches!(
            rule,
            Rule::Leak | Rule::Order | Rule::ObjectState | Rule::IcmInUse | Rule::Wqe
        );
        if consequence && self.faulted {
            log!(
                "card{}: after a fault: {rule:?} {name}: {detail}",
                self.index
            );
        } else {
            self.violation(rule, Some(name), detail);
        }
    }
}
