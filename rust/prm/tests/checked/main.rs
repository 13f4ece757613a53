// SPDX-License-Identifier: GPL-2.0

//! The checked replies, page rounding and the plan.

mod arbitrary;
mod literal;
mod mlx5;
mod pages;
mod plan;

/// The sizes of BARs 0, 2 and 4.
const BARS: [u64; 3] = [1 << 20, 8 << 20, 128 << 20];

/// A mailbox with each run of bytes at its offset.
fn mailbox(runs: &[(usize, &[u8])]) -> Vec<u8> {
    let mut bytes = vec![0; 0x200];
    for (offset, run) in runs {
        bytes[*offset..][..run.len()].copy_from_slice(run);
    }
    bytes
}

/// A mem-free card's QUERY_DEV_LIM, by the byte offsets that Linux's driver reads.
fn dev_lim() -> Vec<u8> {
    mailbox(&[
        (0x10, &[14, 14, 10, 24, 0x60, 10]),
        (0x19, &[17, 7, 24, 0, 24, 0, 6, 0x10, 0, 4]),
        (0x29, &[7]),
        (0x35, &[15, 0x43, 0x31]),
        (0x3b, &[5, 0, 0x0f, 0, 6]),
        (0x44, &[0x00, 0x37, 0x03, 0x47, 0x10, 3, 0, 12]),
        (0x51, &[30, 0x01, 0xf0, 0, 30, 0x01, 0xf0]),
        (0x64, &[0x40, 24]),
        (
            0x80,
            &[
                1, 0, 1, 0, 0, 32, 0, 32, 0, 64, 0, 64, 0, 32, 0, 32, 0, 8, 0, 64,
            ],
        ),
        (0xa0, &[0, 0, 0, 1, 0, 0, 0, 0]),
    ])
}

/// A ConnectX's QUERY_DEV_CAP, in the same way.
fn dev_cap() -> Vec<u8> {
    mailbox(&[
        (0x10, &[14, 14, 6, 24, 0x60, 24]),
        (0x19, &[22, 7, 24, 0, 24, 2, 9, 0x60, 0, 8]),
        (0x29, &[7, 0, 0, 0, 17]),
        (0x35, &[15, 0, 2, 30]),
        (0x3c, &[0x0f, 0x80, 0x80]),
        (
            0x40,
            &[
                0x60, 0, 0, 0, 0, 0x07, 0x80, 0xcf, 0x20, 2, 0, 9, 0x80, 9, 3,
            ],
        ),
        (0x51, &[62, 0x03, 0xf0, 0, 32, 0x02, 0]),
        (0x64, &[0x40, 17, 0x10, 16]),
        (
            0x80,
            &[
                0, 32, 1, 0, 0, 1, 0, 64, 0, 128, 0, 128, 0, 128, 0, 64, 0, 8, 0, 64,
            ],
        ),
        (0x94, &[0, 0, 0x0c, 0xc0, 0, 0, 0x80, 0]),
        (0xa0, &[0, 0, 1, 0, 0, 0, 0, 0]),
        (0xc1, &[0x80]),
    ])
}
