// SPDX-License-Identifier: GPL-2.0

//! Jobs across guests, and `hcalab`, which runs them outside this tree.

use super::host::{command, ends_with, programs, scratch};
use crate::check::has;
use crate::suite::{Suite, Tier};
use anyhow::{ensure, Result};
use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;
use vm::FAILED;

const TWO_GUESTS: &str = include_str!("../../guest/two-guests");

/// A guest for a lab that needs no particular card.
const SMALL: [&str; 3] = ["--card=sinai", "--driver=c", "--timeout=200"];

/// Names, barriers and commands on another guest, with no IP link. The cache is an empty one, in
/// which the kernel's source and its Rust metadata would appear if the C driver needed them.
fn calls(seed: u32) -> Result<()> {
    let (work, cache) = (scratch("jobs, with 'odd' signs")?, scratch("jobs-cache")?);
    let mut input = vec![0; 200_000];
    fastrand::Rng::with_seed(seed.into()).fill(&mut input);
    fs::write(work.join("input"), &input)?;

    let mut lab = command(&["scripts/lab"]);
    for words in [&["--name=far"][..], &["--and", "--name=near"]] {
        lab.args(words).args(SMALL).arg("--workdir").arg(&work);
        lab.args(["--", "bash", "-c", TWO_GUESTS]);
    }
    let stdout = ends_with(0, lab.env("RHCA_CACHE", &cache))?.stdout;
    let expected = format!(
        "arrived1\narrived2\nguests: far near; links: /sys/class/net/lo\n\
         far in {}\nstatus 7\ninput kept\nnear\n\
         guest-run: no guest 'nowhere'; the choices are far, near\nstatus 255\n\
         guest-barrier: --guests must be from 1 to 2\npaced and killed\ndaemon stayed\n",
        work.display()
    );
    ensure!(
        stdout == expected,
        "it printed:\n{stdout}and not:\n{expected}"
    );
    for name in ["copy", "errors"] {
        ensure!(
            fs::read(work.join(name))? == input,
            "'{name}' differs from the input"
        );
    }
    let made = Vec::from_iter(fs::read_dir(cache)?);
    ensure!(made.is_empty(), "--driver c made {made:?}");
    Ok(())
}

/// A guest that crashes fails those that wait for it, and then the run.
fn crash() -> Result<()> {
    let script = "guest-barrier & guest-run guest1 'echo c >/proc/sysrq-trigger'; \
        echo run $?; wait $!; echo barrier $?";
    let mut lab = command(&["scripts/lab"]);
    lab.args(SMALL).arg("--and").args(SMALL);
    let output = ends_with(FAILED, lab.args(["--", "bash", "-c", script]))?;
    has(&output.stdout, &["^run 255\nbarrier 255$"])?;
    has(
        &output.stderr,
        &[
            "guest-run: guest1 has ended",
            "guest-barrier: guest1 has ended",
            "Kernel panic",
        ],
    )
}

/// The package, unpacked and run with none of this tree's variables. `make test-deb` installs it.
fn package() -> Result<()> {
    let top = scratch("hcalab")?;
    let mut deb = command(&["scripts/deb"]);
    ends_with(0, deb.arg(programs()?).arg(&top).arg("hcalab"))?;
    let mut unpack = command(&["sh", "-c", "dpkg-deb --extract hcalab_*.deb ."]);
    ends_with(0, unpack.current_dir(&top))?;
    for name in ["hcasim", "hcactl"] {
        symlink(programs()?.join(name), top.join("usr/bin").join(name))?;
    }
    let work = top.join("work");
    fs::create_dir_all(work.join("inner"))?;
    let hcalab = |arguments: &[&str]| {
        let mut hcalab = Command::new(top.join("usr/bin/hcalab"));
        hcalab.env_clear().env("PATH", "/usr/bin").env("HOME", &top);
        hcalab.args(arguments).current_dir(work.join("inner"));
        hcalab.stdin(std::process::Stdio::null());
        hcalab
    };

    let mistakes: [(&[&str], u8, &str); 8] = [
        (&["./program"], 2, "put -- before the command"),
        (
            &["--driver=rust"],
            FAILED,
            "only Debian's kernel and its C drivers",
        ),
        (&["--package=qperf"], FAILED, "install qperf here"),
        (&["--workdir=/usr"], FAILED, "needs its own /usr;"),
        (&["--name=a b"], 2, "'a b'.*letters, digits"),
        (&["--name=localhost"], 2, "every guest has that name"),
        (
            &["--name=guest2", "--and"],
            FAILED,
            "two guests are named 'guest2'",
        ),
        (&["--card=conectx3"], FAILED, "conectx3.*connectx3"),
    ];
    for (arguments, status, pattern) in mistakes {
        let stderr = ends_with(status, hcalab(arguments).args(["--", "true"]))?.stderr;
        has(&stderr, &[&format!(r"\Ahcalab: .*{pattern}.*\n\z")])?;
    }
    let homeless = ends_with(FAILED, hcalab(&["--", "true"]).env_remove("HOME"))?;
    has(&homeless.stderr, &["set HCALAB_CACHE"])?;

    let script = "ibv_devinfo | grep -o PORT_ACTIVE; hcactl stats | grep -om1 connectx3; \
        guest-run guest 'echo $GREETING ${TMPDIR-unset} >../result'; modprobe -a rdma_ucm rds_rdma; exit 3";
    let mut run = hcalab(&["--sm", "--workdir=..", "--", "bash", "-ec", script]);
    run.env("GREETING", "hello").env("TMPDIR", &top);
    has(
        &ends_with(3, &mut run)?.stdout,
        &["^PORT_ACTIVE\nconnectx3$"],
    )?;
    has(
        &fs::read_to_string(work.join("result"))?,
        &["^hello unset$"],
    )
}

pub fn suite() -> Suite {
    let mut suite = Suite::on_host("jobs");
    suite.host("calls", |options| calls(options.seed));
    suite.host("crash", |_| crash()).tier(Tier::OneIn(4));
    suite.host("package", |_| package()).tier(Tier::OneIn(4));
    suite
}
