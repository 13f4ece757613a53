// SPDX-License-Identifier: GPL-2.0

//! A guest's serial console: kept in a file, and searched for the kernel's reports.

use regex_lite::Regex;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard};
use std::time::Duration;

/// The most lines of a report that are shown. The log has them all.
const REPORT_LINES: usize = 150;

/// The first line of anything that the kernel reports about itself.
static REPORT: LazyLock<Regex> = LazyLock::new(|| {
    let starts = [
        r"-+\[ cut here \]",
        r"(watchdog: )?BUG[: ]",
        "WARNING: ",
        "UBSAN: ",
        "Oops",
        "kernel BUG at",
        "Kernel panic",
        "rust_kernel: panicked",
        "general protection fault",
        "(rcu: )?INFO: (task .* blocked|rcu_.* stall|trying to register non-static key)",
        r"kmemleak: \d+ new suspected",
        r"irq \d+: nobody cared",
        r"DMAR: \[DMA (Read|Write)",
        r"(.*: )?DMA-API: .*(device driver|cacheline tracking)",
    ];
    Regex::new(&format!(r"^(\[[^\]]*\])* ?({})", starts.join("|"))).expect("a valid pattern")
});

#[derive(Default)]
struct Text {
    lines: Vec<String>,
    ended: bool,
}

/// The lines that the console has shown.
#[derive(Clone, Default)]
pub(crate) struct Console(Arc<(Mutex<Text>, Condvar)>);

impl Console {
    /// Reads `serial` in the background, and copies it to `log`.
    pub(crate) fn follow(serial: UnixStream, mut log: File) -> Self {
        let console = Self::default();
        let writer = console.clone();
        std::thread::spawn(move || {
            for line in BufReader::new(serial).split(b'\n').map_while(Result::ok) {
                let line = String::from_utf8_lossy(&line).trim_end().to_owned();
                // A full disk must not hide a report.
                let _ = log.write_all(format!("{line}\n").as_bytes());
                writer.text().lines.push(line);
                writer.0 .1.notify_all();
            }
            writer.text().ended = true;
            writer.0 .1.notify_all();
        });
        console
    }

    fn text(&self) -> MutexGuard<'_, Text> {
        self.0 .0.lock().expect("no holder panics")
    }

    /// The number of lines so far.
    pub(crate) fn len(&self) -> usize {
        self.text().lines.len()
    }

    /// The lines from number `start` on.
    pub(crate) fn since(&self, start: usize) -> Vec<String> {
        self.text().lines[start..].to_vec()
    }

    /// Waits for a line from number `start` on that is `wanted`. Returns whether one came.
    pub(crate) fn wait_for(
        &self,
        start: usize,
        wanted: impl Fn(&str) -> bool,
        limit: Duration,
    ) -> bool {
        let seen = |text: &Text| text.lines[start..].iter().any(|line| wanted(line));
        let waited = self
            .0
             .1
            .wait_timeout_while(self.text(), limit, |text| !text.ended && !seen(text));
        seen(&waited.expect("no holder panics").0)
    }

    /// Waits until the console has ended, or has been silent for `silence`; ten times at most.
    pub(crate) fn settle(&self, silence: Duration) {
        for _ in 0..10 {
            let before = self.len();
            drop(
                self.0
                     .1
                    .wait_timeout_while(self.text(), silence, |text| !text.ended),
            );
            if self.len() == before {
                return;
            }
        }
    }
}

/// The first report among `lines`, and what follows it.
pub(crate) fn find_report(lines: &[String]) -> Option<&[String]> {
    let report = &lines[lines.iter().position(|line| REPORT.is_match(line))?..];
    Some(&report[..report.len().min(REPORT_LINES)])
}

/// The last lines of a log file.
pub(crate) fn tail(log: &Path) -> String {
    let text = String::from_utf8_lossy(&fs::read(log).unwrap_or_default()).into_owned();
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(15)..].join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reported(line: &str) -> bool {
        find_report(&[line.to_owned()]).is_some()
    }

    #[test]
    fn reports_are_found() {
        for line in [
            "[    4.120000] BUG: KASAN: slab-use-after-free in f+0x1/0x2",
            "[    4.120000][  T12] WARNING: possible circular locking dependency detected",
            "UBSAN: shift-out-of-bounds in a.c:1:2",
            "[   14.120000] kmemleak: 2 new suspected memory leaks (see /sys/kernel/debug/kmemleak)",
            "[  244.120000] INFO: task rmmod:91 blocked for more than 120 seconds.",
            "[    4.120000] DMAR: [DMA Read NO_PASID] Request device [01:00.0] fault addr 0x1000",
        ] {
            assert!(reported(line), "{line}");
        }
    }

    #[test]
    fn ordinary_lines_are_not_reports() {
        for line in [
            "[    0.100000] DMA-API: debugging enabled by kernel config",
            "[    0.100000] RETBleed: WARNING: Spectre v2 mitigation leaves CPU vulnerable",
            "[    3.100000] ib_rhca: loading out-of-tree module taints kernel.",
        ] {
            assert!(!reported(line), "{line}");
        }
    }
}
