// SPDX-License-Identifier: GPL-2.0

//! Random payloads, compared byte for byte along with all the memory around them.

use crate::rig::*;
use crate::{same, Options};
use anyhow::{Context, Result};
use std::ops::Range;
use verbs::sys::*;
use verbs::{page_size, Ah, Qp, Work};

/// A length of at most `most`, often within a byte of a packet's or a page's end.
fn length(mtu: usize, most: usize) -> usize {
    let near = |unit: usize| unit * fastrand::usize(1..=3) + fastrand::usize(..3) - 1;
    let length = match fastrand::u8(..6) {
        0 => fastrand::usize(..=4),
        1 => fastrand::usize(..=MAX_INLINE),
        2 | 3 => near(mtu),
        4 => near(page_size()),
        _ => fastrand::usize(..=most),
    };
    length.min(most)
}

/// An unaligned place for `length` bytes within `area`, often across the end of a page.
fn place(length: usize, area: Range<usize>) -> Range<usize> {
    let mut start = fastrand::usize(area.start..=area.end - length);
    if fastrand::bool() {
        let straddling = start
            .next_multiple_of(page_size())
            .saturating_sub(fastrand::usize(..=length.min(page_size())));
        start = straddling.clamp(area.start, area.end - length);
    }
    start..start + length
}

/// The longest message: one scatter entry must be able to hold it.
const LONGEST: usize = ARENA / MAX_SGE - 4096;

/// Cuts `length` bytes into entries that lie apart, in random order. None is empty, because to
/// these cards a length of 0 means 2 GiB.
fn scatter(length: usize) -> Vec<Range<usize>> {
    let mut cuts: Vec<_> = (1..fastrand::usize(1..=MAX_SGE))
        .map(|_| fastrand::usize(..=length))
        .collect();
    cuts.extend([0, length]);
    cuts.sort_unstable();
    cuts.dedup();
    let mut areas: Vec<_> = (0..ARENA).step_by(ARENA / MAX_SGE).collect();
    fastrand::shuffle(&mut areas);
    let pieces = cuts.windows(2).zip(areas);
    pieces
        .map(|(cut, area)| place(cut[1] - cut[0], area..area + ARENA / MAX_SGE))
        .collect()
}

/// One message from `a`: where it is, and what it holds.
struct Payload {
    gather: Vec<Range<usize>>,
    pieces: Vec<Vec<u8>>,
    inline: bool,
}

impl Payload {
    fn new(from: &End, length: usize) -> Self {
        let gather = scatter(length);
        let pieces = gather
            .chunks(1)
            .map(|range| from.arena.fill(range))
            .collect();
        Self {
            gather,
            pieces,
            inline: length <= MAX_INLINE && fastrand::bool(),
        }
    }

    fn work(&self, from: &End, id: u64, opcode: ibv_wr_opcode) -> Work<'_> {
        if self.inline {
            Work::inline(id, opcode, &self.pieces)
        } else {
            Work::new(id, opcode, &from.sges(&self.gather))
        }
    }

    fn describe(&self) -> String {
        format!(
            "gathered from {:?}{}",
            self.gather,
            if self.inline { ", inline" } else { "" }
        )
    }
}

fn check_immediate(completion: &ibv_wc, immediate: Option<u32>) -> Result<()> {
    same!(
        (completion.wc_flags & IBV_WC_WITH_IMM != 0).then(|| completion.immediate()),
        immediate
    );
    Ok(())
}

fn send(rig: &Rig, (a, b): &(Qp, Qp), id: u64, payload: &Payload) -> Result<()> {
    let bytes = payload.pieces.concat();
    let landing = scatter(bytes.len() + fastrand::usize(..3));
    let immediate = fastrand::bool().then(|| fastrand::u32(..));
    let opcode = if immediate.is_some() {
        IBV_WR_SEND_WITH_IMM
    } else {
        IBV_WR_SEND
    };
    b.receive(id, &rig.b.sges(&landing))?;
    a.send(
        payload
            .work(&rig.a, id, opcode)
            .immediate(immediate.unwrap_or(0)),
    )?;
    let (sent, received) = (rig.a.cq.success(id)?, rig.b.cq.success(id)?);
    same!((sent.opcode, sent.qp_num), (IBV_WC_SEND, a.number));
    same!(
        (received.opcode, received.qp_num, received.byte_len),
        (IBV_WC_RECV, b.number, bytes.len() as u32)
    );
    check_immediate(&received, immediate)?;
    rig.b.arena.expect(&landing, &bytes);
    rig.verify()
        .with_context(|| format!("scattered to {landing:?}"))
}

fn write(
    rig: &Rig,
    (a, b): &(Qp, Qp),
    id: u64,
    payload: &Payload,
    immediate: Option<u32>,
) -> Result<()> {
    let bytes = payload.pieces.concat();
    let target = place(bytes.len(), 0..ARENA);
    let opcode = if immediate.is_some() {
        IBV_WR_RDMA_WRITE_WITH_IMM
    } else {
        IBV_WR_RDMA_WRITE
    };
    if immediate.is_some() {
        b.receive(id, &[])?;
    }
    a.send(
        payload
            .work(&rig.a, id, opcode)
            .remote(rig.b.mr.remote(target.start))
            .immediate(immediate.unwrap_or(0)),
    )?;
    same!(rig.a.cq.success(id)?.opcode, IBV_WC_RDMA_WRITE);
    if immediate.is_some() {
        let received = rig.b.cq.success(id)?;
        same!(
            (received.opcode, received.byte_len),
            (IBV_WC_RECV_RDMA_WITH_IMM, bytes.len() as u32)
        );
        check_immediate(&received, immediate)?;
    }
    rig.b.arena.expect_at(target.start, &bytes);
    rig.verify()
        .with_context(|| format!("written to {target:?}"))
}

fn read(rig: &Rig, a: &Qp, id: u64, length: usize) -> Result<()> {
    let (source, landing) = ([place(length, 0..ARENA)], scatter(length));
    let bytes = rig.b.arena.fill(&source);
    a.send(
        Work::new(id, IBV_WR_RDMA_READ, &rig.a.sges(&landing))
            .remote(rig.b.mr.remote(source[0].start)),
    )?;
    let done = rig.a.cq.success(id)?;
    same!(
        (done.opcode, done.byte_len),
        (IBV_WC_RDMA_READ, length as u32)
    );
    rig.a.arena.expect(&landing, &bytes);
    rig.verify()
        .with_context(|| format!("read from {source:?} to {landing:?}"))
}

fn connected(options: &Options, kind: ibv_qp_type) -> Result<()> {
    let rig = Rig::open(options)?;
    for mtu in [
        IBV_MTU_256,
        IBV_MTU_1024,
        rig.a.port.active_mtu.min(rig.b.port.active_mtu),
    ] {
        let pair = rig.connect_with(kind, |attributes| attributes.path_mtu = mtu)?;
        for id in 0..options.rounds {
            let length = length(128 << mtu, LONGEST);
            let payload = Payload::new(&rig.a, length);
            let outcome = match id % 4 {
                1 => write(&rig, &pair, id, &payload, Some(fastrand::u32(..)))
                    .context("write with immediate"),
                // Only an acknowledgement tells when a plain write has landed.
                2 if kind == IBV_QPT_RC => write(&rig, &pair, id, &payload, None).context("write"),
                3 if kind == IBV_QPT_RC => read(&rig, &pair.0, id, length).context("read"),
                _ => send(&rig, &pair, id, &payload).context("send"),
            };
            outcome.with_context(|| {
                format!(
                    "MTU {}, round {id}, {length} bytes {}",
                    128 << mtu,
                    payload.describe()
                )
            })?;
        }
    }
    Ok(())
}

pub fn reliable(options: &Options) -> Result<()> {
    connected(options, IBV_QPT_RC)
}

pub fn unreliable(options: &Options) -> Result<()> {
    connected(options, IBV_QPT_UC)
}

/// A GRH ends with the two GIDs. For RoCE v2 over IPv4, its last 20 bytes are the IP header instead.
fn check_addresses(grh: &[u8], gids: [[u8; 16]; 2]) -> Result<()> {
    let ipv4 = gids.map(|gid| std::net::Ipv6Addr::from(gid).to_ipv4_mapped());
    let is_ipv4 = grh[20] == 0x45;
    match ipv4 {
        [Some(from), Some(to)] if is_ipv4 => {
            same!(grh[32..], [from.octets(), to.octets()].concat())
        }
        _ => same!(grh[8..], gids.concat()),
    }
    Ok(())
}

pub fn datagrams(options: &Options) -> Result<()> {
    let rig = Rig::open(options)?;
    let (a, b) = (rig.a.datagram_qp()?, rig.b.datagram_qp()?);
    let (gids, roce) = ([rig.a.gid, rig.b.gid], rig.a.is_roce());
    let handles = [
        Ah::new(&rig.a.pd, rig.b.path())?,
        Ah::new(&rig.a.pd, global(rig.b.path(), gids[1]))?,
    ];
    let mtu = 128 << rig.a.port.active_mtu.min(rig.b.port.active_mtu);

    let round = |id: u64, payload: &Payload| -> Result<()> {
        let (bytes, routed) = (payload.pieces.concat(), fastrand::bool() || roce);
        let (ah, landing) = (
            &handles[usize::from(routed)],
            place(GRH + bytes.len(), 0..ARENA),
        );
        let immediate = fastrand::bool().then(|| fastrand::u32(..));
        let opcode = if immediate.is_some() {
            IBV_WR_SEND_WITH_IMM
        } else {
            IBV_WR_SEND
        };
        b.receive(id, &[rig.b.mr.sge(landing.clone())])?;
        if id % 8 == 0 {
            // A datagram with the wrong Q_Key is dropped, and leaves the request to the next.
            a.send(Work::new(id, IBV_WR_SEND, &[]).to(ah, b.number, QKEY ^ 1))?;
            rig.a.cq.success(id)?;
        }
        a.send(
            payload
                .work(&rig.a, id, opcode)
                .to(ah, b.number, QKEY)
                .immediate(immediate.unwrap_or(0)),
        )?;
        rig.a.cq.success(id)?;
        let received = rig.b.cq.success(id)?;
        same!(
            (received.byte_len, received.src_qp),
            (landing.len() as u32, a.number)
        );
        if !roce {
            same!(received.slid, rig.a.port.lid);
        }
        same!(received.wc_flags & IBV_WC_GRH != 0, routed);
        check_immediate(&received, immediate)?;
        let header = landing.start..landing.start + GRH;
        if routed {
            check_addresses(&rig.b.arena.buffer.read(header.clone()), gids)?;
        }
        rig.b.arena.expect_at(header.end, &bytes);
        rig.b.arena.accept(header);
        rig.verify()
    };
    for id in 0..2 * options.rounds {
        let payload = Payload::new(&rig.a, length(mtu, mtu));
        round(id, &payload).with_context(|| format!("round {id}, {}", payload.describe()))?;
    }
    Ok(())
}

pub fn atomics(options: &Options) -> Result<()> {
    let rig = Rig::open(options)?;
    let (a, _b) = rig.reliable()?;
    for id in 0..options.rounds {
        let [target, result] = [(); 2].map(|()| fastrand::usize(..ARENA / 8) * 8);
        let before = rig.b.arena.buffer.read(target..target + 8);
        let old = u64::from_ne_bytes(before.as_slice().try_into()?);
        let operand = fastrand::u64(..);
        let (opcode, completes, first, new) = match id % 3 {
            0 => (
                IBV_WR_ATOMIC_FETCH_AND_ADD,
                IBV_WC_FETCH_ADD,
                operand,
                old.wrapping_add(operand),
            ),
            1 => (IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WC_COMP_SWAP, old, operand),
            _ => (
                IBV_WR_ATOMIC_CMP_AND_SWP,
                IBV_WC_COMP_SWAP,
                old ^ (1 << fastrand::u32(..64)),
                old,
            ),
        };
        a.send(
            Work::new(id, opcode, &[rig.a.mr.sge(result..result + 8)]).atomic(
                rig.b.mr.remote(target),
                first,
                operand,
            ),
        )?;
        same!(rig.a.cq.success(id)?.opcode, completes);
        rig.a.arena.expect_at(result, &before);
        rig.b.arena.expect_at(target, &new.to_ne_bytes());
        rig.verify()
            .with_context(|| format!("round {id}: opcode {opcode} with {first:#x} on {old:#x}"))?;
    }
    Ok(())
}

/// Chains of requests that fill the queues and wrap them, mostly unsignalled.
pub fn chains(options: &Options) -> Result<()> {
    let rig = Rig::open(options)?;
    let (a, b) = rig.reliable()?;
    let mut next = 0;
    while next < 10 * u64::from(DEPTH) {
        let count = if next == 0 {
            DEPTH
        } else {
            fastrand::u32(1..=DEPTH)
        };
        let ids = next..next + u64::from(count);
        let signalled = |id: &u64| id % 5 == 0 || id + 1 == ids.end;
        for id in ids.clone() {
            b.receive(id, &rig.landing(id))?;
        }
        let work = |id| {
            if signalled(&id) {
                rig.message(id)
            } else {
                rig.message(id).unsignalled()
            }
        };
        a.send_all(ids.clone().map(work).collect())?;
        ids.clone()
            .filter(signalled)
            .try_for_each(|id| rig.a.cq.success(id).map(drop))?;
        ids.clone()
            .try_for_each(|id| rig.b.cq.success(id).map(drop))?;
        rig.verify().with_context(|| format!("requests {ids:?}"))?;
        next = ids.end;
    }
    rig.a.cq.expect_none()
}

/// Keeps writes in flight, with one object of each kind alive, until the process is killed.
pub fn endless(options: &Options) -> Result<()> {
    let rig = Rig::open(options)?;
    let (a, _b) = rig.reliable()?;
    let _shared = verbs::Srq::new(&rig.a.pd, DEPTH, 1)?;
    let member = rig.a.datagram_qp()?;
    member.set_member(
        crate::multicast::random_group(),
        crate::multicast::LID,
        true,
    )?;
    let in_flight = 8;
    for id in 0.. {
        a.send(
            Work::new(id, IBV_WR_RDMA_WRITE, &[rig.a.mr.sge(0..ARENA)]).remote(rig.b.mr.remote(0)),
        )?;
        if id >= in_flight {
            rig.a.cq.success(id - in_flight)?;
        }
        if id == 2 * in_flight {
            println!("traffic is flowing");
        }
    }
    Ok(())
}
