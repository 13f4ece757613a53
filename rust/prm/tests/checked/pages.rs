// SPDX-License-Identifier: GPL-2.0

//! The firmware's pages on hosts with pages of 4, 16 and 64 KiB.

use prm::pages::{area_size, map_entries};

#[test]
fn an_area_is_rounded_up_to_host_pages() {
    for (pages, host_pages) in [
        (1, [1, 1, 1]),
        (16, [16, 4, 1]),
        (17, [17, 5, 2]),
        (1284, [1284, 321, 81]),
        (1542, [1542, 386, 97]),
    ] {
        for (page_size, expected) in [4096, 16384, 65536].into_iter().zip(host_pages) {
            assert_eq!(area_size(pages, page_size), Some(expected * page_size));
        }
    }
}

#[test]
fn an_absurd_area_is_refused() {
    for pages in [(1 << 18) + 1, 1 << 52, u64::MAX] {
        assert_eq!(area_size(pages, 65536), None);
    }
}

#[test]
fn blocks_become_aligned_runs() {
    let runs = |blocks: &[(u64, u64)], icm| {
        Vec::from_iter(
            map_entries(blocks.iter().copied(), icm).map(|e| (e.icm_address, e.page, e.log_pages)),
        )
    };
    assert_eq!(
        runs(&[(0x40000, 0x40000), (0x3000, 0x6000)], None),
        [(0, 0x40, 6), (0, 3, 0), (0, 4, 2), (0, 8, 0)]
    );
    // Both addresses pass 4 GiB, and the context address limits the alignment too.
    let high = 1 << 32;
    assert_eq!(
        runs(&[(high * 3, 0x4000)], Some(high - 0x2000)),
        [(high - 0x2000, 0x30_0000, 1), (high, 0x30_0002, 1)]
    );
}
