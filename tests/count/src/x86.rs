// SPDX-License-Identifier: GPL-2.0

//! The kinds of x86-64 instruction that counting must tell apart.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Call,
    Return,
    InterruptReturn,
    /// It has a LOCK prefix, or is an XCHG with memory.
    Atomic,
    /// A string instruction with a REP prefix.
    Repeated,
    /// A NOP with this 32-bit displacement.
    Nop(u32),
    Other,
}

const LOCK: u8 = 0xf0;
const REP: [u8; 2] = [0xf2, 0xf3];

pub fn kind(bytes: &[u8]) -> Kind {
    let is_prefix = |byte: &&u8| matches!(**byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f | 0x64..=0x67 | LOCK | 0xf2 | 0xf3);
    let (prefixes, opcode) = bytes.split_at(bytes.iter().take_while(is_prefix).count());
    let repeats = prefixes.iter().any(|prefix| REP.contains(prefix));
    match *opcode {
        _ if prefixes.contains(&LOCK) => Kind::Atomic,
        [0x86 | 0x87, modrm, ..] if modrm >> 6 != 3 => Kind::Atomic,
        [0xe8, ..] => Kind::Call,
        [0xff, modrm, ..] if (modrm >> 3) & 7 == 2 => Kind::Call,
        [0xc3] => Kind::Return,
        [0xcf] => Kind::InterruptReturn,
        [0xa4..=0xa7 | 0xaa..=0xaf] if repeats => Kind::Repeated,
        [0x0f, 0x1f, 0x80, a, b, c, d] => Kind::Nop(u32::from_le_bytes([a, b, c, d])),
        _ => Kind::Other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefixes_and_operands_decide_the_kind() {
        for (bytes, expected) in [
            (&[0x2e, 0xe8, 0, 0, 0, 0][..], Kind::Call),
            (&[0x41, 0xff, 0xd3], Kind::Call),
            (&[0x41, 0xff, 0xe3], Kind::Other),
            (&[0xf0, 0x0f, 0xb1, 0x17], Kind::Atomic),
            (&[0x48, 0x87, 0x07], Kind::Atomic),
            (&[0x66, 0x87, 0xc0], Kind::Other),
            (&[0xf3, 0x48, 0xab], Kind::Repeated),
            (&[0xf3, 0x0f, 0x1e, 0xfa], Kind::Other),
            (&[0x48, 0xcf], Kind::InterruptReturn),
            (&[0x0f, 0x1f, 0x80, 2, 1, 0, 0], Kind::Nop(0x102)),
        ] {
            assert_eq!(kind(bytes), expected, "{bytes:x?}");
        }
    }
}
