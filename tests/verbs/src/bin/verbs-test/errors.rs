// SPDX-License-Identifier: GPL-2.0

//! Requests that must fail, each with the status that the InfiniBand specification gives it.

use crate::rig::*;
use crate::{same, Options};
use anyhow::{Context, Result};
use verbs::sys::*;
use verbs::{page_size, Mr, Pd, Work};

/// The first page of `end`'s memory, registered again.
fn first_page(end: &End, pd: &Pd, access: u32) -> Result<Mr> {
    Ok(Mr::at(
        pd,
        &end.arena.buffer,
        0..page_size(),
        end.arena.buffer.address(),
        access,
    )?)
}

pub fn local(options: &Options) -> Result<()> {
    let rig = Rig::open(options)?;
    let page = first_page(&rig.a, &rig.a.pd, FULL_ACCESS)?;
    let foreign = first_page(&rig.a, &Pd::new(&rig.a.context)?, FULL_ACCESS)?;
    let read_only = first_page(&rig.a, &rig.a.pd, 0)?;
    let stale = first_page(&rig.a, &rig.a.pd, FULL_ACCESS)?.sge(0..8);
    let good = page.sge(0..8);
    let cases = [
        (
            "a key that was never given",
            IBV_WR_RDMA_WRITE,
            ibv_sge {
                lkey: good.lkey ^ 0x00a5_5a00,
                ..good
            },
        ),
        ("a deregistered key", IBV_WR_RDMA_WRITE, stale),
        ("another domain's key", IBV_WR_RDMA_WRITE, foreign.sge(0..8)),
        (
            "one byte past the region",
            IBV_WR_RDMA_WRITE,
            page.sge(page_size() - 7..page_size() + 1),
        ),
        (
            "one byte before the region",
            IBV_WR_RDMA_WRITE,
            ibv_sge {
                addr: good.addr - 1,
                ..good
            },
        ),
        (
            "a read into a read-only region",
            IBV_WR_RDMA_READ,
            read_only.sge(0..8),
        ),
    ];
    for (what, opcode, sge) in cases {
        rig.refused(
            Work::new(0, opcode, &[sge]).remote(rig.b.mr.remote(0)),
            IBV_WC_LOC_PROT_ERR,
        )
        .context(what)?;
    }

    // A receiver's bad key is its own error, and a failed operation to the sender.
    let (a, b) = rig.reliable()?;
    let read_only = first_page(&rig.b, &rig.b.pd, 0)?;
    b.receive(1, &[read_only.sge(0..8)])?;
    a.send(Work::new(2, IBV_WR_SEND, &[good]))?;
    rig.b
        .cq
        .expect(1, IBV_WC_LOC_PROT_ERR)
        .context("a receive into a read-only region")?;
    rig.a
        .cq
        .expect(2, IBV_WC_REM_OP_ERR)
        .context("a send to a read-only region")?;
    rig.verify()
}

pub fn remote(options: &Options) -> Result<()> {
    let rig = Rig::open(options)?;
    let local = [rig.a.mr.sge(0..8)];
    let request = |opcode, target| match opcode {
        IBV_WR_ATOMIC_FETCH_AND_ADD => Work::new(0, opcode, &local).atomic(target, 1, 0),
        _ => Work::new(0, opcode, &local).remote(target),
    };
    let page = first_page(&rig.b, &rig.b.pd, FULL_ACCESS)?;
    let foreign = first_page(&rig.b, &Pd::new(&rig.b.context)?, FULL_ACCESS)?;
    let (address, rkey) = page.remote(0);

    for (name, opcode, right) in [
        ("write", IBV_WR_RDMA_WRITE, IBV_ACCESS_REMOTE_WRITE),
        ("read", IBV_WR_RDMA_READ, IBV_ACCESS_REMOTE_READ),
        (
            "atomic",
            IBV_WR_ATOMIC_FETCH_AND_ADD,
            IBV_ACCESS_REMOTE_ATOMIC,
        ),
    ] {
        let forbidden = first_page(&rig.b, &rig.b.pd, FULL_ACCESS & !right)?;
        let stale = first_page(&rig.b, &rig.b.pd, FULL_ACCESS)?.remote(0);
        let past = if right == IBV_ACCESS_REMOTE_ATOMIC {
            page_size()
        } else {
            page_size() - 7
        };
        for (what, target) in [
            ("a key that was never given", (address, rkey ^ 0x00a5_5a00)),
            ("a deregistered key", stale),
            ("another domain's key", foreign.remote(0)),
            ("past the region", page.remote(past)),
            ("before the region", (address - 8, rkey)),
            ("a region without the right", forbidden.remote(0)),
        ] {
            let context = || format!("{name}, {what}");
            let (_a, b) = rig
                .refused(request(opcode, target), IBV_WC_REM_ACCESS_ERR)
                .with_context(context)?;
            rig.b
                .context
                .expect_event(IBV_EVENT_QP_ACCESS_ERR)
                .with_context(context)?;
            same!(b.query()?.qp_state, IBV_QPS_ERR);
        }
    }
    let misaligned = request(IBV_WR_ATOMIC_FETCH_AND_ADD, page.remote(4));
    rig.refused(misaligned, IBV_WC_REM_INV_REQ_ERR)
        .context("a misaligned atomic")
        .map(drop)
}

pub fn short_receive(options: &Options) -> Result<()> {
    let rig = Rig::open(options)?;
    let (a, b) = rig.reliable()?;
    b.receive(1, &[rig.b.mr.sge(0..99)])?;
    a.send(Work::new(2, IBV_WR_SEND, &[rig.a.mr.sge(0..100)]))?;
    rig.b.cq.expect(1, IBV_WC_LOC_LEN_ERR)?;
    rig.a.cq.expect(2, IBV_WC_REM_INV_REQ_ERR)?;
    rig.b.arena.accept(0..99);
    rig.verify()
}

pub fn receiver_not_ready(options: &Options) -> Result<()> {
    let rig = Rig::open(options)?;
    // Without a limit, the send waits for a receive request.
    let (a, b) = rig.reliable()?;
    a.send(rig.message(1))?;
    rig.a.cq.expect_none()?;
    b.receive(1, &rig.landing(1))?;
    rig.a.cq.success(1)?;
    rig.b.cq.success(1)?;

    for retries in [0, 3] {
        let (a, _b) = rig.connect_with(IBV_QPT_RC, |attributes| attributes.rnr_retry = retries)?;
        a.send(Work::new(2, IBV_WR_SEND, &[rig.a.mr.sge(0..8)]))?;
        rig.a.cq.expect(2, IBV_WC_RNR_RETRY_EXC_ERR)?;
        same!(a.query()?.qp_state, IBV_QPS_ERR);
    }
    rig.verify()
}

pub fn retry_exhaustion(options: &Options) -> Result<()> {
    let rig = Rig::open(options)?;
    // On RoCE a path to nowhere is refused sooner, when its MAC address is looked for.
    for nowhere in [false]
        .into_iter()
        .chain((!rig.a.is_roce()).then_some(true))
    {
        let (a, b) = rig.connect_with(IBV_QPT_RC, |attributes| {
            (attributes.timeout, attributes.retry_cnt) = (10, 2);
            if nowhere {
                attributes.ah_attr.dlid = 0xbfff;
            }
        })?;
        if !nowhere {
            b.enter(IBV_QPS_RESET)?;
        }
        let write =
            |id| Work::new(id, IBV_WR_RDMA_WRITE, &[rig.a.mr.sge(0..8)]).remote(rig.b.mr.remote(0));
        a.send_all(vec![write(1), write(2)])?;
        rig.a
            .cq
            .expect(1, IBV_WC_RETRY_EXC_ERR)
            .context(if nowhere {
                "an unrouted LID"
            } else {
                "a peer in Reset"
            })?;
        rig.a.cq.expect(2, IBV_WC_WR_FLUSH_ERR)?;
    }
    rig.verify()
}

pub fn flush(options: &Options) -> Result<()> {
    let rig = Rig::open(options)?;
    let flushed = |ids: std::ops::Range<u64>| {
        ids.into_iter()
            .try_for_each(|id| rig.a.cq.expect(id, IBV_WC_WR_FLUSH_ERR).map(drop))
    };
    let sge = [rig.a.mr.sge(0..8)];

    let (a, _b) = rig.reliable()?;
    (0..10).try_for_each(|id| a.receive(id, &sge))?;
    a.enter(IBV_QPS_ERR)?;
    flushed(0..10).context("receive requests")?;

    // The peer has no receive request, so these wait. Unsignalled ones are flushed too.
    let (a, _b) = rig.reliable()?;
    a.send_all(
        (10..20)
            .map(|id| Work::new(id, IBV_WR_SEND, &sge).unsignalled())
            .collect(),
    )?;
    rig.a.cq.expect_none()?;
    a.enter(IBV_QPS_ERR)?;
    flushed(10..20).context("send requests")?;
    a.send(Work::new(20, IBV_WR_SEND, &sge))?;
    flushed(20..21).context("a request posted in the Error state")?;
    rig.a.cq.expect_none()?;
    rig.verify()
}
