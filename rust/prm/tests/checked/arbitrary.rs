// SPDX-License-Identifier: GPL-2.0

//! Every parser on arbitrary mailboxes. Overflow checks are on here, as in the kernel.

use crate::{dev_cap, dev_lim, plan::assert_packed, BARS};
use prm::{
    checked::*,
    pages::map_entries,
    profile::{Host, Plan, Request},
    Layout,
};
use proptest::{collection::vec, option, prelude::*, sample::select, test_runner::RngSeed};

/// Noise seldom passes a parser's first check, so most mailboxes are a good one with a few changes.
fn damaged(good: Vec<u8>) -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![any::<u8>(), 0..40u8];
    let changed = vec((0..0xc4usize, byte), 0..6).prop_map(move |changes| {
        let mut bytes = good.clone();
        changes
            .into_iter()
            .for_each(|(offset, byte)| bytes[offset] = byte);
        bytes
    });
    prop_oneof![9 => changed, 1 => vec(any::<u8>(), 0x100)]
}

fn page_size() -> impl Strategy<Value = u64> {
    select(&[4096, 16384, 65536][..])
}

fn request() -> impl Strategy<Value = Request> {
    let count = || {
        option::weighted(
            0.1,
            (any::<u32>(), 0..32u32).prop_map(|(count, shift)| count >> shift),
        )
    };
    [(); 8].map(|()| count()).prop_map(
        |[qps, rdb_per_qp, cqs, srqs, mcgs, mpts, mtt_segments, log_mtts_per_segment]| Request {
            qps,
            rdb_per_qp,
            cqs,
            srqs,
            mcgs,
            mpts,
            mtt_segments,
            log_mtts_per_segment,
        },
    )
}

/// Asserts what the driver relies on when it subtracts and multiplies.
fn assert_usable(format: Format, limits: &Limits, request: &Request, page_size: u64) {
    let memory = Memory {
        start: 0,
        size: limits.max_icm.max(1 << 27),
    };
    assert!(limits.pds.reserved < limits.pds.max && limits.max_sge * 16 <= 2048);
    if let Ok(plan) = Plan::new(
        format,
        limits,
        request,
        Host {
            page_size,
            pages: u64::MAX,
            frugal: false,
        },
        memory,
    ) {
        assert_packed(&plan, page_size, memory);
        assert!(plan.qp.count > plan.special_qpn + 8 && plan.cq.count > limits.cqs.reserved);
        assert!(plan.mpt.count > limits.mpts.reserved && plan.srq.count >= limits.srqs.reserved);
        assert!(
            plan.mtt.count > plan.reserved_mtt_segments
                && plan.qp.count.checked_mul(plan.rdb_per_qp).is_some()
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(std::env::var("SEED").ok().and_then(|seed| seed.parse().ok()).unwrap_or(1)),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn query_dev_lim(bytes in damaged(dev_lim()), tavor: bool, page_size in page_size(), request in request()) {
        let (raw, format) = (Layout::decode(&bytes), if tavor { Format::Tavor } else { Format::MemFree });
        if let Ok(limits) = Limits::infinihost(&raw, format, BARS[1], page_size) {
            assert_usable(format, &limits, &request, page_size);
        }
        prop_assert!(PortLimits::infinihost(&raw).map_or(true, |port| port.gids <= 128 && port.pkeys <= 128));
    }

    #[test]
    fn query_dev_cap(bytes in damaged(dev_cap()), page_size in page_size(), request in request()) {
        if let Ok(limits) = Limits::connectx(&Layout::decode(&bytes), BARS[1], page_size) {
            assert_usable(Format::ConnectX, &limits, &request, page_size);
            if let Ok(Features { blueflame, .. }) = Features::new(&Layout::decode(&bytes), &limits, BARS[1], page_size) {
                prop_assert!(u64::from(blueflame.size) * u64::from(blueflame.per_page) <= page_size);
            }
        }
    }

    #[test]
    fn query_fw_and_query_ddr(mut bytes in vec(any::<u8>(), 0x100), plausible: bool, ddr in vec(any::<u8>(), 0x20), page_size in page_size()) {
        if plausible {
            (bytes[0x0a], bytes[0x0b], bytes[0x0f]) = (0, 3, bytes[0x0f] % 17);
            [0x20, 0x30, 0x50].into_iter().for_each(|offset| bytes[offset..][..6].fill(0));
            [0x27, 0x37, 0x47, 0x4f, 0x57].into_iter().for_each(|offset| bytes[offset] &= !3);
        }
        let parsed = [Format::Tavor, Format::MemFree].map(|format| Firmware::infinihost(&Layout::decode(&bytes), format, BARS));
        for firmware in parsed.into_iter().chain([Firmware::connectx(&Layout::decode(&bytes), BARS)]).flatten() {
            prop_assert!(firmware.commands.is_power_of_two() && firmware.commands <= 256);
            for at in Firmware::clock(&Layout::decode(&bytes), BARS).into_iter().chain([firmware.clear_interrupt]) {
                prop_assert!(at.offset + 8 <= BARS[at.bar as usize / 2]);
            }
            if let Some(ErrorBuffer { at, words }) = firmware.errors {
                prop_assert!((1..=16).contains(&words) && at.offset + 4 * words as u64 <= BARS[at.bar as usize / 2]);
            }
            let raw = Layout::decode(&bytes);
            if let CommandDoorbells::Present { page, words } = CommandDoorbells::new(&raw, BARS[1], page_size) {
                prop_assert!(page + page_size <= BARS[1] && words.iter().all(|&word| word as u64 + 4 <= page_size));
            }
            let memory = Memory::attached(&Layout::decode(&ddr), &raw);
            prop_assert!(memory.map_or(true, |memory| memory.start + memory.size == raw.fw_start_or_clear_int));
        }
    }

    #[test]
    fn query_adapter_port_and_hca(bytes in vec(any::<u8>(), 0x200)) {
        let adapter = Adapter::new(&Layout::decode(&bytes));
        prop_assert!(adapter.inta_pin.unwrap_or(0) < 64 && adapter.board_id().all(|c| c == ' ' || c.is_ascii_graphic()));
        let port = PortOffer::new(&Layout::decode(&bytes)).ok();
        prop_assert!(port.is_none_or(|port| port.log_macs.max(port.log_vlans) <= 7));
        let port = port.map(|port| port.limits);
        prop_assert!(port.is_none_or(|port| port.gids <= 128 && (1..=5).contains(&port.mtu)));
        prop_assert_eq!(Firmware::clock_khz(&Layout::decode(&bytes)) / 1000, u16::from_be_bytes([bytes[12], bytes[13]]).into());
    }

    #[test]
    fn mlx5_queue_and_pages(shape: u8, interface in 4..7u8, count: u32, shift in 0..32u32) {
        let checked = QueueShape::new(&Layout::decode(&[0, 0, 0, 0, 0, interface, 0, 0]), &Layout::decode(&[0, 0, 0, 0, 0, 0, 0, shape]));
        let (entries, stride) = (1u32 << (shape >> 4), 1usize << (shape & 15));
        let usable = interface == 5 && entries <= 32 && stride >= 64 && entries as usize * stride <= 4096;
        prop_assert_eq!(checked.ok(), usable.then_some(QueueShape { entries, stride }));
        let count = count >> shift;
        let pages = wanted_pages(&Layout::decode(&u64::from(count).to_be_bytes()));
        prop_assert_eq!(pages.ok(), (count <= 1 << 18).then_some(count as usize));
    }

    #[test]
    fn map_entries_cover_the_blocks(blocks in vec((0..1u64 << 40, 1..200u64), 0..5), first in 0..1u64 << 30) {
        let in_bytes = blocks.iter().map(|&(page, pages)| (page << 12, pages << 12));
        let mut mapped = Vec::new();
        for entry in map_entries(in_bytes, Some(first << 12)) {
            prop_assert_eq!((entry.page % (1 << entry.log_pages), entry.icm_address >> 12), (0, first + mapped.len() as u64));
            mapped.extend(entry.page..entry.page + (1 << entry.log_pages));
        }
        prop_assert_eq!(mapped, Vec::from_iter(blocks.iter().flat_map(|&(page, pages)| page..page + pages)));
    }
}
