// SPDX-License-Identifier: GPL-2.0

//! Memory regions and windows.

use crate::rig::*;
use crate::{same, Options};
use anyhow::{Context, Result};
use std::ops::Range;
use verbs::sys::*;
use verbs::{page_size, Buffer, Mr, Mw, Pd, Qp, Work};

const HUGE_PAGE: usize = 2 << 20;
/// A multiple of every page size that a driver could pick for these regions.
const ANY_PAGE_SIZE: u64 = 1 << 30;

/// Writes new bytes to `target`, which must be `range` of `arena`.
fn write(rig: &Rig, qp: &Qp, target: (u64, u32), arena: &Arena, range: Range<usize>) -> Result<()> {
    let source = [Range {
        start: 0,
        end: range.len(),
    }];
    arena.expect_at(range.start, &rig.a.arena.fill(&source));
    qp.send(Work::new(0, IBV_WR_RDMA_WRITE, &rig.a.sges(&source)).remote(target))?;
    rig.a.cq.success(0)?;
    arena.verify()
}

fn small_write(rig: &Rig, target: (u64, u32)) -> Work<'static> {
    Work::new(0, IBV_WR_RDMA_WRITE, &[rig.a.mr.sge(0..8)]).remote(target)
}

fn write_refused(rig: &Rig, target: (u64, u32)) -> Result<()> {
    rig.refused(small_write(rig, target), IBV_WC_REM_ACCESS_ERR)
        .map(drop)
}

/// Registers random parts of `arena` under other addresses, and writes at and around their ends.
/// Each iova has the same offset in a block of `block` bytes as the memory has.
fn regions(rig: &Rig, arena: &Arena, block: u64) -> Result<()> {
    let (a, _b) = rig.reliable()?;
    let size = arena.buffer.size();
    for near in [
        arena.buffer.address(),
        0,
        (1 << 32) - 1,
        fastrand::u64(..1 << 63),
    ] {
        let start = fastrand::usize(..size / 4);
        let range = start..fastrand::usize(size * 3 / 4..=size);
        let iova = near / block * block + (arena.buffer.address() + start as u64) % block;
        let check = || -> Result<()> {
            let mr = Mr::at(&rig.b.pd, &arena.buffer, range.clone(), iova, FULL_ACCESS)
                .context("ibv_reg_mr_iova")?;
            let length = fastrand::usize(1..ARENA / 2);
            for offset in [0, (range.len() - length) / 2, range.len() - length] {
                write(
                    rig,
                    &a,
                    mr.remote(offset),
                    arena,
                    start + offset..start + offset + length,
                )?;
            }
            write_refused(rig, mr.remote(range.len() - 7))?;
            arena.verify()
        };
        check().with_context(|| format!("{range:?} registered at {iova:#x}"))?;
    }
    Ok(())
}

/// More pages than one mailbox, or one page of the translation table, can describe.
fn many_pages() -> Result<Arena> {
    Ok(Arena::new(Buffer::new(1200 * page_size())?))
}

fn few_huge_pages() -> Result<Arena> {
    std::fs::write(
        "/sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages",
        "3",
    )?;
    Ok(Arena::new(
        Buffer::huge(3 * HUGE_PAGE).context("no huge pages")?,
    ))
}

pub fn iova(options: &Options) -> Result<()> {
    regions(&Rig::open(options)?, &many_pages()?, ANY_PAGE_SIZE)
}

pub fn huge_pages(options: &Options) -> Result<()> {
    regions(&Rig::open(options)?, &few_huge_pages()?, ANY_PAGE_SIZE)
}

/// An iova needs to agree with the memory only within a small page, which rules larger ones out.
pub fn odd_iova(options: &Options) -> Result<()> {
    let rig = Rig::open(options)?;
    regions(&rig, &many_pages()?, page_size() as u64)?;
    regions(&rig, &few_huge_pages()?, page_size() as u64)
}

/// Registers a region whose MTT entries fill more than two chunks of ICM.
pub fn long_region(options: &Options) -> Result<()> {
    const PAGES_IN_CHUNK: usize = (256 << 10) / size_of::<u64>();
    let pd = Pd::new(&verbs::Context::open(Some(&options.device))?)?;
    let buffer = Buffer::new((2 * PAGES_IN_CHUNK + 1) * page_size())?;
    // With this address the card cannot be given larger pages.
    let iova = buffer.address() ^ page_size() as u64;
    Mr::at(&pd, &buffer, 0..buffer.size(), iova, 0).context("ibv_reg_mr_iova")?;
    Ok(())
}

pub fn reregister(options: &Options) -> Result<()> {
    let rig = Rig::open(options)?;
    let (a, _b) = rig.reliable()?;
    let (small, large) = (
        Arena::new(Buffer::new(page_size())?),
        Arena::new(Buffer::new(40 * page_size())?),
    );
    let (pd, other_pd) = (&rig.b.pd, Pd::new(&rig.b.context)?);
    let mut mr = Mr::new(pd, &small.buffer, IBV_ACCESS_LOCAL_WRITE)?;
    write_refused(&rig, mr.remote(0)).context("before it has the right")?;

    // A peer keeps the key that it has.
    let target = mr.remote(10);
    mr.reregister(IBV_REREG_MR_CHANGE_ACCESS, pd, &small.buffer, FULL_ACCESS)
        .context("new rights")?;
    write(&rig, &a, target, &small, 10..page_size()).context("with new rights")?;

    let old = mr.iova;
    mr.reregister(IBV_REREG_MR_CHANGE_TRANSLATION, pd, &large.buffer, 0)
        .context("new memory")?;
    write(
        &rig,
        &a,
        mr.remote(38 * page_size() + 1),
        &large,
        38 * page_size() + 1..40 * page_size(),
    )
    .context("with new memory")?;
    write_refused(&rig, (old, mr.remote(0).1)).context("at the old address")?;

    mr.reregister(IBV_REREG_MR_CHANGE_PD, &other_pd, &large.buffer, 0)
        .context("new domain")?;
    write_refused(&rig, mr.remote(0)).context("from the old domain")?;

    let all = IBV_REREG_MR_CHANGE_TRANSLATION | IBV_REREG_MR_CHANGE_PD | IBV_REREG_MR_CHANGE_ACCESS;
    mr.reregister(all, pd, &small.buffer, FULL_ACCESS)
        .context("all at once")?;
    write(&rig, &a, mr.remote(0), &small, 0..100).context("after all at once")?;
    large.verify()
}

pub fn windows(options: &Options) -> Result<()> {
    let rig = Rig::open(options)?;
    let mr = Mr::new(
        &rig.b.pd,
        &rig.b.arena.buffer,
        IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND,
    )?;
    let (window, right) = (page_size() + 100..3 * page_size(), IBV_ACCESS_REMOTE_WRITE);
    let at = |offset, rkey| (mr.remote(offset).0, rkey);

    let mw = Mw::new(&rig.b.pd, IBV_MW_TYPE_1).context("a type 1 window")?;
    let (a, b) = rig.reliable()?;
    b.bind(1, &mw, &mr, window.clone(), right)?;
    same!(rig.b.cq.success(1)?.opcode, IBV_WC_BIND_MW);
    let first_key = mw.rkey();
    write(
        &rig,
        &a,
        at(window.start, first_key),
        &rig.b.arena,
        window.clone(),
    )
    .context("through a type 1 window")?;
    write_refused(&rig, at(window.start - 1, first_key)).context("before the window")?;
    write_refused(&rig, at(window.end - 7, first_key)).context("past the window")?;
    b.bind(2, &mw, &mr, window.clone(), IBV_ACCESS_REMOTE_READ)?;
    rig.b.cq.success(2)?;
    write_refused(&rig, at(window.start, first_key))
        .context("with the key of an earlier binding")?;
    write_refused(&rig, at(window.start, mw.rkey())).context("through a read-only window")?;
    drop(mw);

    if rig.b.context.attributes()?.orig_attr.device_cap_flags & IBV_DEVICE_MEM_WINDOW_TYPE_2B == 0 {
        println!("the card has no type 2 windows");
        return Ok(());
    }
    for by_peer in [false, true] {
        let mw = Mw::new(&rig.b.pd, IBV_MW_TYPE_2).context("a type 2 window")?;
        let (a, b) = rig.reliable()?;
        let rkey = mw.rkey() ^ 0x55;
        b.send(Work::bind(3, &mw, rkey, &mr, window.clone(), right))?;
        rig.b.cq.success(3)?;
        write(
            &rig,
            &a,
            at(window.start, rkey),
            &rig.b.arena,
            window.clone(),
        )
        .context("through a type 2 window")?;
        write_refused(&rig, at(window.start, rkey)).context("through another queue pair")?;
        if by_peer {
            b.receive(4, &[])?;
            a.send(Work::new(4, IBV_WR_SEND_WITH_INV, &[]).immediate(rkey))?;
            rig.a.cq.success(4)?;
            let received = rig.b.cq.success(4)?;
            same!(
                (received.wc_flags & IBV_WC_WITH_INV, received.immediate()),
                (IBV_WC_WITH_INV, rkey)
            );
        } else {
            b.send(Work::new(4, IBV_WR_LOCAL_INV, &[]).immediate(rkey))?;
            rig.b.cq.success(4)?;
        }
        a.send(small_write(&rig, at(window.start, rkey)))?;
        rig.a
            .cq
            .expect(0, IBV_WC_REM_ACCESS_ERR)
            .context("through an invalidated window")?;
    }
    rig.verify()
}
