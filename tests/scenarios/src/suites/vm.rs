// SPDX-License-Identifier: GPL-2.0

//! The promises of `scripts/vm`, on which every other scenario rests.

use super::host::{command, ends_with, scratch};
use crate::check::{find, has};
use crate::suite::{Suite, Tier};
use anyhow::{ensure, Context, Result};
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use vm::{Config, Driver, Guest, Kernel, KernelChoice, Model, Module, RunDir, FAILED};

const SHOW_SOFTWARE: &str = include_str!("../../guest/show-software");
const SHOW_DRIVERS: &str = include_str!("../../guest/show-drivers");

fn vm(options: &[&str], script: &str) -> Command {
    let mut vm = command(&["--default-signal=INT", "scripts/vm"]);
    vm.args(["--card", "sinai", "--driver", "c"]);
    vm.args(options).args(["--", "bash", "-c", script]);
    vm
}

fn streams(seed: u32) -> Result<()> {
    let share = scratch("a folder, with 'odd' characters")?;
    let mut input = vec![0; 300_000];
    fastrand::Rng::with_seed(seed.into()).fill(&mut input);
    fs::write(share.join("input"), &input)?;
    let script = r#"tee /share/copy; printf '[%s]' "$0" "$@" >&2; cat /sys/module/ib_mthca/parameters/msi_x >&2; sleep 1000 & exit 7"#;
    let mut vm = vm(
        &[
            "--param",
            "msi_x=0",
            "--share",
            share.to_str().context("the path is not UTF-8")?,
        ],
        script,
    );
    vm.args(["two words", "", "$HOME \"'"])
        .stdin(File::open(share.join("input"))?)
        .stdout(File::create(share.join("output"))?);
    has(
        &ends_with(7, &mut vm)?.stderr,
        &[r#"^\[two words\]\[\]\[\$HOME "'\]0$"#],
    )?;
    for name in ["output", "copy"] {
        ensure!(
            fs::read(share.join(name))? == input,
            "the {name} differs from the input"
        );
    }
    Ok(())
}

/// A command's success does not hide a kernel warning or a violation.
fn reports() -> Result<()> {
    let script = "echo 'WARNING: made up' >/dev/kmsg; \
        read -r bar _ </sys/bus/pci/drivers/ib_mthca/0*/resource; rmmod ib_mthca; \
        setpci -d 15b3: COMMAND=6; busybox devmem $((bar + 0x80698)) 32 0xee0e8000";
    let stderr = ends_with(FAILED, &mut vm(&[], script))?.stderr;
    has(
        &stderr,
        &["WARNING: made up", r"violation on card 0 \(sinai\)"],
    )?;
    let logs = Path::new(find(&stderr, "the logs are in (.*)")?);
    has(
        &fs::read_to_string(logs.join("guest-console.log"))?,
        &["ib_mthca"],
    )
}

/// An added package is set up and runs, and the tool tree is as it was. A module loads when the
/// kernel asks for it, and a card's driver does not load for the card's id.
fn software() -> Result<()> {
    let mut vm = command(&["scripts/vm", "--card=sinai", "--driver=none", "--cpus=3"]);
    // Only the package's own script makes the name nc.
    vm.args([
        "--package=netcat-openbsd",
        "--",
        "bash",
        "-c",
        SHOW_SOFTWARE,
    ]);
    has(
        &ends_with(0, &mut vm)?.stdout,
        &[r"\A3\n0\n\tvfat\nmthca: 0\nwritten\nOpenBSD netcat"],
    )?;
    let own_tree = std::env::var_os("RHCA_TREE").is_some_and(|tree| tree == "/");
    for file in ["/etc/rhca-note", "/usr/bin/nc.openbsd"] {
        ensure!(own_tree || !Path::new(file).exists(), "the tree has {file}");
    }
    // The second time, apt could not start.
    let broken = scratch("no-apt")?.join("apt.conf");
    fs::write(&broken, "not a setting")?;
    let mut again = command(&["scripts/guest-root", "netcat-openbsd", "bash"]);
    ends_with(0, again.env("APT_CONFIG", broken)).map(drop)
}

/// Each family gets its PCI driver, and an override to the other name works too.
fn driver_names() -> Result<()> {
    let mut vm = command(&["scripts/vm", "--card=sinai", "--card=connectx3"]);
    vm.args(["--card=connectx5", "--", "bash", "-c", SHOW_DRIVERS]);
    has(
        &ends_with(0, &mut vm)?.stdout,
        &[
            r"\Aib_rhca:mthca0 mlx_rhca:mlx4_0 mlx_rhca:mlx5_0 $",
            "^ib_rhca:mthca0 ib_rhca:mlx4_0 ib_rhca:mlx5_0 $",
        ],
    )
}

fn timeout() -> Result<()> {
    let mut vm = vm(
        &["--timeout", "50"],
        "hcactl fault hang:MAD_IFC; ibv_devinfo",
    );
    has(
        &ends_with(FAILED, &mut vm)?.stderr,
        &[
            "timed out after 50 s",
            "task:ibv_devinfo +state:D",
            "mthca_cmd_wait",
        ],
    )
}

fn oops() -> Result<()> {
    let kernel = Arc::new(Kernel::prepare(&KernelChoice::Stock)?);
    let source = vm::top().join("tests/scenarios/broken");
    let mut build = command(&["scripts/module"]);
    let module = ends_with(0, build.env("RHCA_SOURCE", &source).arg(&kernel.build))?.stdout;

    let model = Arc::new(Model::start(RunDir::new()?, &["--card=sinai".into()])?);
    let config = Config {
        module: Some(Module(module.trim_end().into())),
        driver: Driver::Rust,
        timeout: Some(Duration::from_secs(200)),
        ..Config::new(kernel, &model)
    };
    let error = Guest::boot_all(&model, vec![config])
        .err()
        .context("the broken module loaded")?;
    let line = fs::read_to_string(source.join("ib_rhca.rs"))?
        .lines()
        .position(|line| line.contains("must name this line"));
    let frame = format!(
        r"ib_rhca::look_up\+0x.*\n +at .*ib_rhca\.rs:{}:",
        line.context("no marked line")? + 1
    );
    has(&format!("{error:#}"), &["index out of bounds", &frame])
}

/// A running `scripts/vm`, and the model, QEMU and the janitor that it started.
struct Running {
    vm: Child,
    children: Vec<(String, String)>,
}

impl Running {
    fn start(options: &[&str]) -> Result<Self> {
        let mut vm = vm(options, "echo up; sleep 300")
            .process_group(0)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        let mut line = String::new();
        BufReader::new(vm.stdout.as_mut().context("no pipe")?).read_line(&mut line)?;
        let list =
            fs::read_to_string(format!("/proc/{0}/task/{0}/children", vm.id())).unwrap_or_default();
        let name = |pid| fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
        let running = Self {
            children: list
                .split_whitespace()
                .map(|pid| (name(pid), pid.into()))
                .collect(),
            vm,
        };
        ensure!(
            line == "up\n" && running.children.len() == 3,
            "it printed {line:?} and started {:?}",
            running.children
        );
        Ok(running)
    }

    /// The names in its folder under `build/vm`.
    fn files(&self) -> Result<Vec<String>> {
        let name = |entry: &fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        let runs = fs::read_dir(vm::top().join("build/vm"))?.flatten();
        let own = runs.filter(|run| name(run).contains(&format!("-{}-", self.vm.id())));
        let folder = own.max_by_key(name).context("the run has no folder")?;
        Ok(fs::read_dir(folder.path())?
            .flatten()
            .map(|file| name(&file))
            .collect())
    }

    /// Waits for it and its children to end and leave only logs. Returns its standard error.
    fn finish(&mut self) -> Result<String> {
        let mut stderr = String::new();
        self.vm
            .stderr
            .take()
            .context("no pipe")?
            .read_to_string(&mut stderr)?;
        ensure!(!self.vm.wait()?.success(), "it succeeded");
        let alive = |pid| {
            fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
        };
        let deadline = Instant::now() + Duration::from_secs(20);
        while let Some(left) = self.children.iter().find(|(_, pid)| alive(pid)) {
            ensure!(Instant::now() < deadline, "{left:?} was left behind");
            std::thread::sleep(Duration::from_millis(50));
        }
        let files = self.files()?;
        ensure!(
            files.iter().all(|name| name.ends_with(".log")),
            "it left {files:?}"
        );
        Ok(stderr)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Either fails only if it has ended.
        let _ = self.vm.kill();
        let _ = self.vm.wait();
    }
}

fn model_dies() -> Result<()> {
    let mut running = Running::start(&[])?;
    let (_, model) = running
        .children
        .iter()
        .find(|(name, _)| name.starts_with("hcasim"))
        .context("no model")?;
    ends_with(0, &mut command(&["kill", "-KILL", model]))?;
    has(&running.finish()?, &["the model died"])
}

/// A terminal sends Ctrl-C to the whole process group.
fn interrupted() -> Result<()> {
    let mut running = Running::start(&[])?;
    has(&running.files()?.join("\n"), &["^control.sock$"])?;
    let group = format!("-{}", running.vm.id());
    ends_with(0, &mut command(&["kill", "-INT", "--", &group]))?;
    running.finish().map(drop)
}

/// gdb attaches as the message says; and SIGKILL, which cannot be caught, leaves nothing.
fn gdb_then_killed() -> Result<()> {
    let mut running = Running::start(&["--gdb"])?;
    let stderr = BufReader::new(running.vm.stderr.as_mut().context("no pipe")?);
    let advice = stderr
        .lines()
        .map_while(Result::ok)
        .find(|line| line.contains("attach with"))
        .context("no advice")?;
    let gdb = format!(
        "{} -batch -ex 'info registers cr0'",
        find(&advice, "attach with: (.*)")?
    );
    has(
        &ends_with(0, &mut command(&["sh", "-c", &gdb]))?.stdout,
        &[r"^cr0 .*\bPG\b"],
    )?;
    running.vm.kill()?;
    running.finish().map(drop)
}

fn shell() -> Result<()> {
    // script gives it a terminal. What is typed before the guest's shell opens its own is lost.
    let typist = "while sleep 1; do echo 'tty; exit $((40 + 2))'; done";
    let session = format!(
        "{typist} | timeout 200 script -qec 'scripts/vm --card sinai --driver c' /dev/null"
    );
    has(
        &ends_with(42, &mut command(&["sh", "-c", &session]))?.stdout,
        &["/dev/hvc0"],
    )
}

pub fn suite() -> Suite {
    let mut suite = Suite::on_host("vm");
    suite.host("streams", |options| streams(options.seed));
    suite.host("reports", |_| reports());
    suite.host("software", |_| software());
    suite
        .host("driver-names", |_| driver_names())
        .tier(Tier::OneIn(2));
    suite.host("oops", |_| oops());
    suite.host("gdb-then-killed", |_| gdb_then_killed());
    suite.host("model-dies", |_| model_dies());
    suite
        .host("interrupted", |_| interrupted())
        .tier(Tier::OneIn(3));
    suite.host("shell", |_| shell());
    suite.host("timeout", |_| timeout()).tier(Tier::OneIn(3));
    suite.with_core("streams|reports", 4)
}
