// SPDX-License-Identifier: GPL-2.0

//! The lines of the kernel's log that bear on a card.

use crate::address::Address;
use anyhow::{Context, Result};
use regex_lite::Regex;
use rustix::fs::OFlags;
use std::fs::File;
use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;

/// The most lines that are kept of one warning or oops, and between two calls of [`Log::take`].
const REPORT_LINES: u32 = 100;
const MAX_LINES: usize = 500;
/// The kernel's longest record.
const RECORD_SIZE: usize = 8192;

/// Picks lines. The machine's others are none of our business.
struct Filter {
    subject: Regex,
    warning: Regex,
    /// How many more lines may belong to the last warning.
    in_report: u32,
    warned: bool,
    lines: Vec<String>,
    left_out: usize,
}

impl Filter {
    fn new(address: &Address) -> Result<Self> {
        let address = regex_lite::escape(&address.to_string());
        Ok(Self {
            subject: Regex::new(&format!(
                r"{address}|mlx[45_]|mthca|rhca|infiniband|\bib_|DMAR|AMD-Vi"
            ))?,
            warning: Regex::new(concat!(
                r"^(WARNING|BUG|UBSAN|Oops|kernel BUG|rust_kernel: panicked|INFO: task|irq \d+: nobody",
                r"|watchdog: BUG|.*Watchdog detected hard LOCKUP|rcu: INFO: .*stall)",
            ))?,
            in_report: 0,
            warned: false,
            lines: Vec::new(),
            left_out: 0,
        })
    }

    /// Takes a record of `/dev/kmsg`: priority, number, microseconds and flags, and then the text.
    fn add(&mut self, record: &str) -> Option<()> {
        let (head, text) = record.lines().next()?.split_once(';')?;
        let time: u64 = head.split(',').nth(2)?.parse().ok()?;
        if self.warning.is_match(text) {
            (self.in_report, self.warned) = (REPORT_LINES, true);
        }
        if self.in_report > 0 || self.subject.is_match(text) {
            if self.lines.len() < MAX_LINES {
                self.lines
                    .push(format!("[{:.3}] {text}\n", time as f64 / 1e6));
            } else {
                self.left_out += 1;
            }
        }
        let ends_report = text.contains("end trace") || text.contains("</TASK>");
        self.in_report = if ends_report {
            0
        } else {
            self.in_report.saturating_sub(1)
        };
        Some(())
    }
}

pub struct Log {
    kmsg: File,
    filter: Filter,
}

impl Log {
    /// Follows the log from now on.
    pub fn open(address: &Address) -> Result<Self> {
        let mut options = File::options();
        options
            .read(true)
            .custom_flags(OFlags::NONBLOCK.bits() as i32);
        let mut kmsg = options
            .open("/dev/kmsg")
            .context("cannot read the kernel's log")?;
        kmsg.seek(SeekFrom::End(0))?;
        Ok(Self {
            kmsg,
            filter: Filter::new(address)?,
        })
    }

    fn catch_up(&mut self) {
        let mut record = [0; RECORD_SIZE];
        loop {
            match self.kmsg.read(&mut record) {
                Ok(length @ 1..) => {
                    _ = self.filter.add(&String::from_utf8_lossy(&record[..length]))
                }
                // The kernel has overwritten some.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => self.filter.left_out += 1,
                _ => return,
            }
        }
    }

    /// Whether the kernel has logged a bug or a warning since the last call.
    pub fn take_warning(&mut self) -> bool {
        self.catch_up();
        std::mem::take(&mut self.filter.warned)
    }

    /// The lines since the last call.
    pub fn take(&mut self) -> String {
        self.catch_up();
        let text = std::mem::take(&mut self.filter.lines).concat();
        match std::mem::take(&mut self.filter.left_out) {
            0 => text,
            count => format!("{text}At least {count} more lines are left out.\n"),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn lockups_and_stalls_are_warnings() {
        for (text, warns) in [
            ("watchdog: BUG: soft lockup - CPU#1 stuck for 26s!", true),
            (
                "watchdog: CPU1: Watchdog detected hard LOCKUP on cpu 1",
                true,
            ),
            ("rcu: INFO: rcu_preempt self-detected stall on CPU", true),
            ("rcu: INFO: rcu_sched detected stalls on CPUs/tasks:", true),
            ("watchdog: watchdog0: watchdog did not stop!", false),
        ] {
            let mut filter = super::Filter::new(&"1:0.0".parse().unwrap()).unwrap();
            filter.add(&format!("0,1,1,-;{text}\n"));
            assert_eq!(filter.warned, warns, "{text}");
        }
    }

    #[test]
    fn the_cards_lines_and_whole_warnings_are_kept() {
        let mut filter = super::Filter::new(&"1:0.0".parse().unwrap()).unwrap();
        for text in [
            "usb 1-1: SerialNumber: 1234",
            "pci 0000:01:00.0: reset\n SUBSYSTEM=pci",
            "WARNING: mm/slub.c:1 at kfree",
            " kfree+0x1/0x2",
            " </TASK>",
            "audit: user logged in",
        ] {
            filter.add(&format!("6,1,1500000,-;{text}\n"));
        }
        let kept = "[1.500] pci 0000:01:00.0: reset\n[1.500] WARNING: mm/slub.c:1 at kfree\n\
            [1.500]  kfree+0x1/0x2\n[1.500]  </TASK>\n";
        assert_eq!((&*filter.lines.concat(), filter.warned), (kept, true));
    }
}
