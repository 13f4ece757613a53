// SPDX-License-Identifier: GPL-2.0

//! The report. Each part is on the disk before the next step starts, so a crash leaves what came
//! before it.

use crate::card::{read, Binding, Card};
use crate::dump::Dump;
use crate::log::Log;
use crate::privacy::Privacy;
use anyhow::{ensure, Context, Result};
use rustix::fs::{major, minor};
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// How the names start of the file systems that may need the network. FUSE has GlusterFS and sshfs.
const REMOTE: &str = "nfs cifs smb lustre gpfs beegfs wekafs ceph pvfs2 9p afs gfs2 ocfs2 fuse.";

/// Fails if the report would go over a network. If that is the card's, a write would never end.
pub fn check_place(path: Option<&Path>) -> Result<()> {
    let path = std::path::absolute(path.unwrap_or(Path::new(".")))?;
    let found = path.ancestors().find_map(|path| path.metadata().ok());
    let device = found.map_or(0, |found| found.dev());
    let device = format!("{}:{}", major(device), minor(device));
    // `statfs` will not do, as 9P gives the server's type.
    let mounts = read("/proc/self/mountinfo");
    let kind = mounts
        .lines()
        .find(|line| line.split(' ').nth(2) == Some(&device))
        .and_then(|line| line.split(" - ").nth(1))
        .unwrap_or_default();
    ensure!(
        !REMOTE.split(' ').any(|name| kind.starts_with(name)),
        "{} is on a network file system, which may need this card; give --output a file on a local disk",
        path.display()
    );
    Ok(())
}

pub struct Report {
    pub path: PathBuf,
    pub privacy: Privacy,
    pub log: Log,
    file: File,
}

/// Makes a file in this folder. An earlier report may be all that is left of a crash, and stays.
fn new_file(card: &Card) -> (PathBuf, io::Result<File>) {
    let address = card.address.to_string().replace(':', "-");
    let create = |number: u32| {
        let path = PathBuf::from(format!("rhca-check-{address}-{number}.txt"));
        let file = File::create_new(&path);
        (path, file)
    };
    let is_taken = |error: &io::Error| error.kind() == ErrorKind::AlreadyExists;
    (1..)
        .map(create)
        .find(|(_, file)| !file.as_ref().is_err_and(is_taken))
        .expect("the numbers do not end")
}

impl Report {
    pub fn start(path: Option<&Path>, card: &Card, original: &Binding) -> Result<Self> {
        let log = Log::open(&card.address)?;
        let (path, file) =
            path.map_or_else(|| new_file(card), |path| (path.into(), File::create(path)));
        let mut report = Self {
            file: file.with_context(|| format!("cannot write {}", path.display()))?,
            path,
            privacy: Privacy::default(),
            log,
        };
        report.privacy.learn_machine();
        let facts = format!(
            "kernel: {} on {}\ncard: {}, vendor {}, device {}, revision {}\nIOMMU: {}\nfound with: {original}\n",
            read("/proc/sys/kernel/osrelease"),
            std::env::consts::ARCH,
            card.address,
            card.read("vendor"),
            card.read("device"),
            card.read("revision"),
            Some(card.read("iommu_group/type")).filter(|kind| !kind.is_empty()).unwrap_or("none".into()),
        );
        report.section(concat!("rhca-check ", env!("CARGO_PKG_VERSION")), &facts)?;
        Ok(report)
    }

    /// Adds text that is known to identify nothing.
    fn write(&mut self, text: &str) -> Result<()> {
        let written = self.file.write_all(text.as_bytes());
        // A pipe or a terminal cannot be synced, and needs no such thing.
        let _ = self.file.sync_data();
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }

    pub fn heading(&mut self, title: &str) -> Result<()> {
        self.write(&format!("\n== {title}\n"))
    }

    /// Adds text from elsewhere, under a heading.
    pub fn section(&mut self, title: &str, text: &str) -> Result<()> {
        self.heading(title)?;
        self.write(&self.privacy.scrub(text))
    }

    /// Adds how a check went, and shows that too.
    pub fn result(&mut self, check: &str, verdict: &str, detail: &str) -> Result<()> {
        let line = match detail.trim() {
            "" => format!("{check}: {verdict}"),
            detail => format!("{check}: {verdict}: {}", self.privacy.scrub(detail)),
        };
        say!("  {line}");
        self.write(&(line + "\n"))
    }

    /// Adds what the kernel has logged since the last time, if anything.
    pub fn log(&mut self, title: &str) -> Result<()> {
        match &*self.log.take() {
            "" => Ok(()),
            lines => self.section(title, lines),
        }
    }

    /// Adds the dump, and the profile if the card got far enough for one. `when` ends each heading.
    pub fn dump(&mut self, when: &str, dump: Result<Dump>) -> Result<()> {
        let Dump(dump) = match dump {
            Ok(dump) => dump,
            Err(error) => return self.section(&format!("No dump{when}"), &format!("{error:#}\n")),
        };
        self.write(&format!("\n== Dump{when}\n{dump}"))?;
        match hcasim::import::profile(&dump) {
            Ok(profile) => self.write(&format!("\n== Profile{when}\n{profile}")),
            Err(error) => self.section(&format!("No profile{when}"), &format!("{error:#}\n")),
        }
    }

    /// Adds the rest of the log, and how the checks and the card's return ended.
    pub fn end(&mut self, failures: u32, [checked, restored]: [&Result<()>; 2]) -> Result<()> {
        self.privacy.learn_machine();
        self.log("Log at the end")?;
        let told = |result: &Result<()>| match result {
            Ok(()) => "yes".into(),
            Err(error) => format!("no: {error:#}"),
        };
        let (checked, restored) = (told(checked), told(restored));
        self.section(
            "End",
            &format!(
                "failed checks: {failures}\nran to the end: {checked}\ncard put back: {restored}\n"
            ),
        )
    }
}
