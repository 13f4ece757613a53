// SPDX-License-Identifier: GPL-2.0

//! arm64 guests, with each page size. Such a guest boots slowly, so one has every family.

use super::verbs::{self, verbs_test};
use super::{client, query, MLX5};
use crate::check::{find, has, lacks};
use crate::differences::same;
use crate::lan::{self, CONNECTX3};
use crate::session::Session;
use crate::suite::{Machine, Stage, Suite};
use anyhow::{ensure, Result};
use vm::{Arch, Driver, KernelChoice};

const TWO_LINKS: &str = include_str!("../../guest/two-links");

/// Each InfiniBand card talks to the next. ConnectX-4 is the mlx5 whose UARs are as large as a page.
const CARDS: [&str; 7] = [
    "tavor",
    "sinai",
    "connectx3",
    MLX5,
    CONNECTX3,
    CONNECTX3,
    "connectx4",
];
const INFINIBAND: usize = 4;
const ETHERNET: [usize; 2] = [4, 5];
const CONNECTX4: usize = 6;

/// Besides the data cases, those in which the size of a page has a part.
const PAGE_CASES: [&str; 9] = [
    "iova",
    "huge-pages",
    "cq-resize",
    "cq-notify",
    "srq",
    "driver-data",
    "reregister",
    "bad-doorbells",
    "forked-doorbells",
];

fn devinfo(t: &mut Session<'_>, card: usize) -> Result<String> {
    let device = t.device(card)?;
    let text = t.sh(&format!("ibv_devinfo -v -d {device}"))?;
    has(
        &text,
        &[
            r"^hca_id:\s+(mthca|mlx4_|mlx5_)\d$",
            r"state:\s+PORT_ACTIVE",
            r"GID\[  0\]:\s+fe80",
        ],
    )?;
    let paged = [
        "page_size_cap",
        "vendor_part_id",
        "hca_core_clock",
        "fw_ver",
    ];
    let lines = text
        .lines()
        .filter(|line| paged.iter().any(|name| line.contains(name)));
    Ok(Vec::from_iter(lines).join("\n"))
}

/// Pings and a file go from one card to the other and back. `mode` is IPoIB's.
fn link(t: &mut Session<'_>, cards: [usize; 2], mtu: u32, mode: &str) -> Result<()> {
    t.install_script(lan::ECHO_FILE)?;
    let before = t.stats(cards[1])?.packets["sent"];
    let (near, far) = (t.pci(cards[0]), t.pci(cards[1]));
    let text = t.script(TWO_LINKS, &[&near, &far, &mtu.to_string(), mode])?;
    lan::all_answered(&text, 5)?;
    lacks(&text, r"wrong data|BAD CHECKSUM|truncated|Errors\s+[1-9]")?;
    let sum = find(&text, r"^\d+ 2097152$")?;
    has(&text, &[&format!("^{sum}\n{sum}$"), "TcpInCsumErrors"])?;
    // No packet on the fabric is longer than a jumbo frame.
    let sent = t.stats(cards[1])?.packets["sent"] - before;
    ensure!(
        sent >= (2 << 20) / 9000,
        "the far card sent only {sent} packets"
    );
    Ok(())
}

/// `geneve-send` waits for the completion of each send.
fn raw_packet(t: &mut Session<'_>) -> Result<()> {
    let (before, device) = (t.stats(CONNECTX4)?.packets["sent"], t.device(CONNECTX4)?);
    t.sh(&format!("geneve-send -d {device} --no-tunnel"))?;
    let sent = t.stats(CONNECTX4)?.packets["sent"] - before;
    ensure!(sent == 10, "{sent} frames were sent, not 10");
    Ok(())
}

/// mlx5's clock is mapped only in a page of 4 KiB. `hca-clock` checks the rate.
fn clock(t: &mut Session<'_>, card: usize, is_mapped: bool) -> Result<()> {
    let command = format!("hca-clock -d {}", t.device(card)?);
    let output = t.attempt(&command)?;
    ensure!(
        (output.status == 0) == is_mapped,
        "`{command}` gave {output:?}"
    );
    match is_mapped {
        true => has(&output.stdout, &["^measured rate:"]),
        false => has(
            &output.stderr,
            &["ibv_query_rt_values_ex: Operation not supported"],
        ),
    }
}

/// Binds `card` anew. Its mailboxes and all its other small buffers must take fewer pages than
/// there are mailboxes: two for each command slot, and two for polled commands.
fn small_buffers(t: &mut Session<'_>, card: usize, page: u64) -> Result<()> {
    t.unbind(card)?;
    let bind = t.sysfs_command(Driver::Rust, card, "bind");
    let trace = t.traced(&["dma/dma_alloc"], |t| t.sh(&bind).map(drop))?;
    let pages = trace.matches(&format!(" size={page} ")).count();
    let address = t.guest.pci_address(card);
    let slots = t.sh(&format!("cat /sys/kernel/debug/rhca-{address}/slots"))?;
    let mailboxes = 2 * (slots.matches("0x").count() + 1);
    let found = format!("{pages} single pages, {mailboxes} mailboxes");
    println!("     {}: {found}", CARDS[card]);
    ensure!((1..mailboxes).contains(&pages), found);
    Ok(())
}

fn add_infiniband(suite: &mut Suite, arch: Arch, page: u64, card: usize) {
    let (name, peer) = (CARDS[card], (card + 1) % INFINIBAND);
    suite.compare(format!("devinfo/{name}"), same, move |t| devinfo(t, card));
    suite.compare(format!("query-sweep/{name}"), same, move |t| {
        query::sweep(t, card, name)
    });
    for case in verbs::cases(name) {
        // These register memory with the peer, so the card is its own.
        let peer = if PAGE_CASES.contains(&case.name) {
            card
        } else {
            peer
        };
        if verbs::DATA.contains(&case.name) || PAGE_CASES.contains(&case.name) {
            let body = move |t: &mut Session<'_>| verbs_test(t, case.name, card, peer).map(drop);
            suite
                .add(format!("{}/{name}", case.name), body)
                .minutes(5)
                .rust_only = case.hostile;
        }
    }
    if name.starts_with("connectx") {
        suite.add(format!("clock/{name}"), move |t| {
            clock(t, card, name != MLX5 || page == 4096)
        });
    }
    for (mode, mtu) in [("datagram", 2044), ("connected", 65520)] {
        let body = move |t: &mut Session<'_>| {
            t.sh("modprobe ib_ipoib")?;
            link(t, [card, peer], mtu, mode)
        };
        suite.add(format!("ipoib-{mode}/{name}"), body).minutes(5);
    }
    let kernel = KernelChoice::Cross(arch);
    suite
        .add(format!("kernel-edges/{name}"), move |t| {
            client::edges_on(t, &kernel, card)
        })
        .rust_only();
}

pub fn suite((arch, page): (Arch, u64)) -> Suite {
    let machine = Machine {
        kernel: KernelChoice::Cross(arch),
        ..Machine::new(&CARDS, Stage::Subnet)
    };
    let mut suite = Suite::in_guest(arch.name(), machine);
    suite.add("machine", move |t| {
        has(
            &t.sh("uname -m; getconf PAGESIZE")?,
            &[&format!(r"\Aaarch64\n{page}$")],
        )
    });
    suite.add("raw-packet/connectx4", raw_packet);
    for card in 0..INFINIBAND {
        add_infiniband(&mut suite, arch, page, card);
    }
    for mtu in [1500, 9000] {
        suite
            .add(format!("ethernet-{mtu}/{CONNECTX3}"), move |t| {
                link(t, ETHERNET, mtu, "")
            })
            .minutes(5);
    }
    // Last, as they take the cards from the subnet. A mailbox fills a page of 4 KiB.
    let shared = if page > 4096 { INFINIBAND } else { 0 };
    for (card, name) in CARDS.into_iter().enumerate().take(shared) {
        let body = move |t: &mut Session<'_>| small_buffers(t, card, page);
        suite.add(format!("small-buffers/{name}"), body).rust_only();
    }
    suite.in_soak()
}

/// Each flavour, and the size of its pages.
pub const FLAVOURS: [(Arch, u64); 2] = [(Arch::Arm64With16k, 16384), (Arch::Arm64, 4096)];
