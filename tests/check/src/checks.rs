// SPDX-License-Identifier: GPL-2.0

//! The checks that each driver gets.

use crate::card::{read, Card};
use crate::child::{self, check_signals};
use crate::drivers::Driver;
use crate::dump::Dump;
use crate::report::Report;
use crate::Options;
use anyhow::{anyhow, ensure, Context, Result};
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// The cases of `verbs-test`. Each compares all of both ends' memory with what it should hold.
const TRAFFIC: [&str; 3] = ["rc-data", "ud-data", "cq-notify"];
const POLL: Duration = Duration::from_millis(500);

/// The package has `verbs-test` off the `PATH`. In the build it lies beside this program.
fn verbs_test() -> Result<PathBuf> {
    let own = std::env::current_exe()?;
    ["../libexec/rhca-check/verbs-test", "verbs-test"]
        .map(|path| own.with_file_name(path))
        .into_iter()
        .find(|path| path.is_file())
        .context("verbs-test is missing; install the package rhca-check again")
}

/// Fails unless the programs that the checks run are there.
pub fn find_tools(options: &Options) -> Result<()> {
    child::need("ibv_devinfo", "ibverbs-utils")?;
    if options.opensm {
        child::need("opensm", "opensm")?;
    }
    verbs_test().map(drop)
}

/// The number and the state of each InfiniBand port in the output of `ibv_devinfo`.
fn ports(devinfo: &str) -> Vec<(&str, &str)> {
    let (mut number, mut state, mut ports) = ("", "", Vec::new());
    for line in devinfo.lines() {
        match Vec::from_iter(line.split_whitespace())[..] {
            ["port:", value] => number = value,
            ["state:", value, ..] => state = value,
            ["link_layer:", "InfiniBand"] => ports.push((number, state)),
            _ => {}
        }
    }
    ports
}

pub struct Checks<'a> {
    card: &'a Card,
    options: &'a Options,
    report: &'a mut Report,
    /// Whether the C driver got an active port, if it came as far as waiting for one.
    c_was_active: Option<bool>,
    pub failures: u32,
}

impl<'a> Checks<'a> {
    pub fn new(card: &'a Card, options: &'a Options, report: &'a mut Report) -> Self {
        Self {
            card,
            options,
            report,
            c_was_active: None,
            failures: 0,
        }
    }

    /// Records how a check went, and gives its value if it passed.
    fn record<T>(&mut self, check: &str, result: Result<T>) -> Result<Option<T>> {
        check_signals()?;
        match &result {
            Ok(_) => self.report.result(check, "ok", "")?,
            Err(error) => self.report.result(check, "FAILED", &format!("{error:#}"))?,
        }
        self.failures += u32::from(result.is_err());
        Ok(result.ok())
    }

    fn probe(&self, driver: &Driver) -> Result<()> {
        self.card.bind(driver.name)?;
        // udev renames the device. A machine without it has nothing to wait for.
        let _ = child::run(&["udevadm", "settle", "--timeout=30"]);
        self.card.device().map(drop)
    }

    fn run_opensm(&self, port: &str) -> Result<()> {
        let gid = read(format!(
            "/sys/class/infiniband/{}/ports/{port}/gids/0",
            self.card.device()?
        ));
        let guid = format!("0x{}", String::from_iter(gid.split(':').skip(4)));
        child::run_whole(&["modprobe", "ib_umad"])?;
        child::run(&["opensm", "--once", "--timeout", "2000", "--guid", &guid]).map(drop)
    }

    /// Waits for an active port, and gives its number.
    fn active_port(&self) -> Result<Option<String>> {
        let deadline = Instant::now() + Duration::from_secs(self.options.wait.into());
        let mut may_manage = self.options.opensm;
        loop {
            let devinfo = child::run(&["ibv_devinfo", "-d", &self.card.device()?])?;
            let ports = ports(&devinfo);
            let first = |state| ports.iter().find(|port| port.1 == state).map(|port| port.0);
            match (first("PORT_ACTIVE"), first("PORT_INIT")) {
                (Some(port), _) => return Ok(Some(port.into())),
                (_, Some(port)) if std::mem::take(&mut may_manage) => self.run_opensm(port)?,
                _ if ports.is_empty() || Instant::now() >= deadline => return Ok(None),
                _ => std::thread::sleep(POLL),
            }
        }
    }

    fn traffic(&mut self) -> Result<()> {
        let no_port = "no InfiniBand port became active; that takes a cable, and a subnet manager or --opensm";
        if self.c_was_active == Some(false) {
            return self
                .report
                .result("traffic", "skipped", "the C driver had no active port");
        }
        say!(
            "  Waiting up to {} s for an active port.",
            self.options.wait
        );
        let port = match self.active_port().transpose() {
            Some(port) => port,
            None if self.c_was_active == Some(true) => Err(anyhow!(
                "no port became active, though one did on the C driver"
            )),
            None => {
                self.c_was_active = Some(false);
                return self.report.result("traffic", "skipped", no_port);
            }
        };
        let Some(port) = self.record("active port", port)? else {
            return Ok(());
        };
        self.c_was_active = Some(true);
        let program = verbs_test()?.display().to_string();
        for case in TRAFFIC {
            let run = |device: String| {
                child::run(&[&program, case, "--device", &device, "--port", &port])
            };
            self.record(
                &format!("{case} on port {port}"),
                self.card.device().and_then(run),
            )?;
        }
        Ok(())
    }

    fn query(&self) -> Result<String> {
        let devinfo = child::run(&["ibv_devinfo", "-v", "-d", &self.card.device()?])?;
        ensure!(devinfo.contains("port:"), "{devinfo}");
        let lines = devinfo
            .lines()
            .filter(|line| !line.contains("_guid:") && !line.contains("GID["));
        Ok(lines.flat_map(|line| [line, "\n"]).collect())
    }

    /// Saves the dump and the log, in case the machine does not survive the next step.
    fn save(&mut self, driver: &Driver, when: &str) -> Result<()> {
        // The dump comes first, as it tells which numbers to keep out of the log.
        if driver.is_ours() && driver.has_dump {
            let dump = Dump::read(self.card, &mut self.report.privacy);
            self.report.dump(when, dump)?;
        }
        self.report.log(&format!("Log on {}{when}", driver.name))
    }

    /// Gives the card to `driver`, checks it, and takes it back.
    pub fn run(&mut self, driver: &Driver) -> Result<()> {
        check_signals()?;
        self.card.unbind()?;
        check_signals()?;
        self.report.log("Log before the probe")?;
        say!("On {}:", driver.name);
        self.report.heading(&format!("Probe on {}", driver.name))?;
        let probed = self.probe(driver);
        self.report.privacy.learn_machine();
        let probed = self.record("probe", probed)?.is_some();
        self.save(driver, "")?;

        if probed {
            self.report.heading(&format!("Checks on {}", driver.name))?;
            self.traffic()?;
            if let Some(devinfo) = self.record("queries", self.query())? {
                self.report
                    .section(&format!("ibv_devinfo -v on {}", driver.name), &devinfo)?;
            }
            self.save(driver, " after the checks")?;
        }

        self.report
            .heading(&format!("Removal of {}", driver.name))?;
        let removed =
            self.card.driver().is_none() || self.record("removal", self.card.unbind())?.is_some();
        let quiet = if self.report.log.take_warning() {
            Err(anyhow!("the kernel logged a bug or a warning"))
        } else {
            Ok(())
        };
        self.record("kernel log", quiet)?;
        self.report
            .log(&format!("Log of the removal of {}", driver.name))?;
        // The card's link to its driver goes before the removal starts, and so proves nothing.
        ensure!(removed, "{} did not let go of the card", driver.name);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn ethernet_ports_are_left_out() {
        let devinfo = "hca_id:\tmlx4_0\n\tphys_port_cnt:\t2\n\
            \t\tport:\t1\n\t\t\tstate:\t\tPORT_ACTIVE (4)\n\t\t\tlink_layer:\tEthernet\n\n\
            \t\tport:\t2\n\t\t\tstate:\t\tPORT_INIT (2)\n\t\t\tlink_layer:\tInfiniBand\n";
        assert_eq!(super::ports(devinfo), [("2", "PORT_INIT")]);
    }
}
