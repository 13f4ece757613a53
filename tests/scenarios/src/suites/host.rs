// SPDX-License-Identifier: GPL-2.0

//! The user's commands, run as a user runs them.

use crate::check::has;
use crate::suite::{Suite, Tier};
use anyhow::{ensure, Context, Result};
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use vm::{Arch, Kernel, KernelChoice, Output};

/// A command at the top of the tree, which does not inherit this run's make variables.
pub fn command(argv: &[&str]) -> Command {
    let mut command = Command::new("env");
    command
        .args(argv)
        .current_dir(vm::top())
        .stdin(Stdio::null());
    for name in [
        "MAKEFLAGS",
        "MAKELEVEL",
        "ONLY",
        "SEED",
        "JOBS",
        "LIST",
        "FILTER",
        "BUDGET",
    ] {
        command.env_remove(name);
    }
    command
}

/// Runs `command`, which must end with `status`.
pub fn ends_with(status: u8, command: &mut Command) -> Result<Output> {
    let output = command.output()?;
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes).into_owned());
    let arguments = Vec::from_iter(command.get_args());
    ensure!(
        output.status.code() == Some(status.into()),
        "{arguments:?} ended with {}, not {status}\n{stdout}{stderr}",
        output.status
    );
    Ok(Output {
        status,
        stdout,
        stderr,
    })
}

/// An empty folder under `build`.
pub fn scratch(name: &str) -> Result<PathBuf> {
    let dir = vm::top().join("build/scratch").join(name);
    if dir.exists() {
        fs::remove_dir_all(&dir)?;
    }
    fs::create_dir_all(&dir)?;
    Ok(dir)
}

/// Where the workspace's programs are built.
pub fn programs() -> Result<PathBuf> {
    let target = std::env::var_os("CARGO_TARGET_DIR").context("use scripts/env")?;
    Ok(PathBuf::from(target).join("debug"))
}

fn cargo_test() -> Result<()> {
    let output = ends_with(
        0,
        &mut command(&[
            "cargo",
            "test",
            "--quiet",
            "--workspace",
            "--manifest-path",
            "tests/Cargo.toml",
        ]),
    )?;
    let counts = output.stdout.lines().filter_map(|line| {
        line.strip_prefix("test result: ok. ")?
            .split(' ')
            .next()?
            .parse::<u32>()
            .ok()
    });
    let passed: u32 = counts.sum();
    println!("     {passed} host tests");
    ensure!(passed > 0, "no test ran");
    Ok(())
}

/// Each mistake gets one line that names it and the choices.
fn mistakes() -> Result<()> {
    let profile = scratch("mistakes")?.join("typo.toml");
    fs::write(
        &profile,
        "base = \"sinai\"\r\n[query_dev_lim]\r\nlog_max_qsp = 20\r\n",
    )?;
    let profile = profile.to_str().context("the path is not UTF-8")?;
    let mistakes: [(&[&str], u8, &str); 19] = [
        (&["--card", "conectx3"], 125, "conectx3.*tavor.*connectx3"),
        (&["--card", profile], 125, "log_max_qsp.*log_max_qps"),
        (&["--fault", "drop-msi"], 125, "drop-msi.*drop-intx"),
        (&["--driver", "c", "--param", "msix=0"], 125, "msix.*msi_x"),
        (&["--param", "msi_x"], 2, "msi_x.*NAME=VALUE"),
        (&["--drvier", "c"], 2, "--drvier.*--card.*--driver"),
        (&["--driver", "go"], 2, "'go'.*c, rust, none"),
        (&["--kernel", "stok"], 2, "stok.*stock, debug"),
        (&["--arch", "arm"], 2, "'arm'.*amd64, arm64, arm64-16k"),
        (
            &["--arch", "arm64", "--iommu"],
            125,
            "--iommu needs an amd64",
        ),
        (
            &["--arch", "arm64", "--kernel", "debug"],
            125,
            "only for amd64",
        ),
        (&["--memory", "lots"], 2, "lots.*4G"),
        (&["--cpus", "0"], 2, "'0'.*1..=255"),
        (
            &["--kernel", "debug", "--driver", "c"],
            125,
            "no C drivers.*stock",
        ),
        (
            &["--package=-oDir=/"],
            125,
            "'-oDir=/' is not the name of a",
        ),
        (
            &["--package", "a; false"],
            125,
            "'a; false' is not the name of a",
        ),
        // To apt, these two mean the removal of one package, and a pattern.
        (&["--package", "hello-"], 125, "hello-"),
        (&["--package", "hell."], 125, r"hell\."),
        (&["--share", "nowhere"], 2, "nowhere.*No such file"),
    ];
    for (arguments, status, pattern) in mistakes {
        let output = ends_with(
            status,
            command(&["scripts/vm"])
                .args(arguments)
                .args(["--", "true"]),
        )?;
        // Another run's build may be waited for, and announced.
        let lines: Vec<_> = output
            .stderr
            .lines()
            .filter(|line| !line.starts_with("rhca: "))
            .collect();
        ensure!(
            output.stdout.is_empty() && lines.len() == 1,
            "{arguments:?} gave:\n{}{}",
            output.stdout,
            output.stderr
        );
        has(lines[0], &[pattern])?;
    }
    has(
        &ends_with(2, &mut command(&["make", "KDIR=/nowhere"]))?.stderr,
        &["/nowhere.*has no .config"],
    )?;
    for (target, budget, pattern) in [
        ("soak", "BUDGET=2h", "'2h'.*BUDGET is a number of minutes"),
        ("test", "BUDGET=5", "BUDGET is only for make soak"),
    ] {
        let mut make = command(&["make", target, budget, "LIST=1"]);
        has(&ends_with(2, &mut make)?.stderr, &[pattern])?;
    }
    has(
        &ends_with(2, &mut command(&["make", "test", "ONLY=no such scenario"]))?.stderr,
        &["no scenario matches"],
    )
}

/// `hcactl` refuses what the model could not do, and an interrupted model leaves no socket.
fn model_by_hand() -> Result<()> {
    let (dir, programs) = (scratch("by-hand")?, programs()?);
    // A socket's address is short, so both run in the folder.
    let mut model = Command::new("env")
        .arg("--default-signal=INT")
        .arg(programs.join("hcasim"))
        .args([
            "serve",
            "--until-eof",
            "--dir=.",
            "--card=sinai",
            "--card=sinai",
        ])
        .current_dir(&dir)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let _input = model.stdin.take();
    BufReader::new(model.stdout.take().context("no pipe")?).read_line(&mut String::new())?;
    let hcactl = |status, arguments: &[&str]| {
        let mut hcactl = Command::new(programs.join("hcactl"));
        ends_with(
            status,
            hcactl
                .arg("--control=control.sock")
                .args(arguments)
                .current_dir(&dir),
        )
    };
    let long = format!("fail:{}", "x".repeat(5000));
    has(
        &hcactl(2, &["--card=2", "stats"])?.stderr,
        &["no card 2: the cards are 0 to 1"],
    )?;
    has(&hcactl(2, &["fault", &long])?.stderr, &["too long"])?;
    has(&hcactl(0, &["--card=1", "stats"])?.stdout, &["sinai"])?;

    ends_with(0, &mut command(&["kill", "-INT", &model.id().to_string()]))?;
    let (status, left) = (model.wait()?, Vec::from_iter(fs::read_dir(&dir)?));
    ensure!(
        status.signal() == Some(2) && left.is_empty(),
        "it ended with {status}, and left {left:?}"
    );
    Ok(())
}

pub fn quick() -> Suite {
    let mut suite = Suite::on_host("host");
    suite.host("cargo-test", |_| cargo_test());
    suite.host("mistakes", |_| mistakes());
    suite.host("model-by-hand", |_| model_by_hand());
    suite
}

pub fn demo() -> Suite {
    let mut suite = Suite::on_host("make");
    suite.host("run", |_| {
        let patterns = [
            r"mlx4_0: +mlx_rhca$",
            r"^\d+ iters in",
            r"completion timestamp_mask:\s+0x0000ffffffffffff$",
            r"hca_core_clock:\s+427000kHZ$",
            r"^measured rate:\s+4[23]\d{4} kHz$",
        ];
        has(
            &ends_with(0, &mut command(&["make", "run"]))?.stdout,
            &patterns,
        )
    });
    suite
}

/// The debug kernel's folder stands for a kernel that the user built.
pub fn user_kernel() -> Suite {
    let mut suite = Suite::on_host("make");
    suite.needs_debug_kernel = true;
    suite
        .host("user-kernel", |_| {
            let dir = Kernel::prepare(&KernelChoice::Debug)?
                .build
                .display()
                .to_string();
            ends_with(0, &mut command(&["make", &format!("KDIR={dir}")]))?;
            let share = scratch("user-kernel")?;
            fs::copy(vm::top().join("ib_rhca.ko"), share.join("ib_rhca.ko"))?;
            let mut vm = command(&[
                "scripts/vm",
                "--card",
                "sinai",
                "--driver",
                "none",
                "--kernel",
                &dir,
                "--share",
            ]);
            vm.arg(share)
                .args(["--", "sh", "-c", "insmod /share/ib_rhca.ko && ibv_devinfo"]);
            has(&ends_with(0, &mut vm)?.stdout, &[r"^hca_id:\s+mthca0"])
        })
        .tier(Tier::OneIn(6));
    // It writes the same file, so it must not run beside that.
    suite
        .host("cross-build", |_| cross_build())
        .tier(Tier::Soak);
    suite
}

fn cross_build() -> Result<()> {
    let dir = Kernel::prepare(&KernelChoice::Cross(Arch::Arm64))?.build;
    let make = |arch| command(&["make", &format!("KDIR={}", dir.display()), arch]);
    has(
        &ends_with(2, &mut make("ARCH=x86"))?.stderr,
        &["is for arm64, not for ARCH=x86"],
    )?;
    ends_with(0, &mut make("ARCH=arm64"))?;
    let header = ends_with(0, &mut command(&["llvm-readelf", "-h", "ib_rhca.ko"]))?;
    has(&header.stdout, &[r"Machine:\s+AArch64"])
}
