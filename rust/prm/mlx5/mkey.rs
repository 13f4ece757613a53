// SPDX-License-Identifier: GPL-2.0

//! Memory keys (MKEYs) and their translations.
//!
//! A key is its index, which firmware chooses, then the [`MkeyContext::variant`] byte.

use crate::{codes::codes, layout};

/// [`MkeyContext::qpn`] of a key that is bound to no QP.
pub const ANY_QP: u32 = 0xff_ffff;
/// The unit in which translations are counted: two [`MttEntry`]s, or one [`KlmEntry`].
pub const OCTWORD: usize = 16;
/// The bytes to which the translations in a UMR are padded.
pub const TRANSLATION_ALIGN: usize = 64;
/// The alignment of translations that a UMR points to.
pub const TRANSLATION_POINTER_ALIGN: usize = 2048;

codes! {
    /// How a key translates addresses.
    pub struct AccessMode(u8) {
        /// They are bus addresses.
        PHYSICAL = 0,
        /// Through [`MttEntry`]s.
        MTT = 1,
        /// Through [`KlmEntry`]s, which name other keys.
        KLM = 2,
    }
}

layout! {
    /// A memory key. A UMR WQE carries one too.
    pub struct MkeyContext[0x40] {
        /// It gives no access until a UMR fills it.
        free: bool = 0x00[30],
        /// A UMR may change it.
        umr_enabled: bool = 0x00[15],
        /// Allow atomics.
        atomic: bool = 0x00[14],
        /// Allow remote writes.
        remote_write: bool = 0x00[13],
        /// Allow remote reads.
        remote_read: bool = 0x00[12],
        /// Allow local writes.
        local_write: bool = 0x00[11],
        /// Allow local reads.
        local_read: bool = 0x00[10],
        /// How it translates.
        access_mode: AccessMode = 0x00[9:8],
        /// The only QP that may use it, or [`ANY_QP`].
        qpn: u32 = 0x04[31:8],
        /// The key's low byte.
        variant: u8 = 0x04[7:0],
        /// It covers every address.
        whole_space: bool = 0x0c[31],
        /// A peer may invalidate it.
        remote_invalidate: bool = 0x0c[24],
        /// The protection domain.
        pd: u32 = 0x0c[23:0],
        /// Its first address.
        start: u64 = 0x10[63:0],
        /// Its length.
        length: u64 = 0x18[63:0],
        /// The room for translations, in [`OCTWORD`]s.
        translation_octwords: u32 = 0x34[31:0],
        /// Log2 of its pages' size in bytes.
        log_page_size: u8 = 0x38[5:0],
    }

    /// CREATE_MKEY.
    pub struct MkeyOptions[8] {
        /// The rights in each [`MttEntry`] count.
        page_access: bool = 0x04[31],
    }

    /// The payload of CREATE_MKEY, which the translations follow, and of QUERY_MKEY's reply.
    pub struct CreateMkey[0x100] {
        /// The key.
        context: MkeyContext = 0x00,
        /// The translations that follow, in [`OCTWORD`]s.
        octwords: u32 = 0x50[31:0],
    }

    /// A page of a key.
    pub struct MttEntry[8] {
        /// Its bus address in units of 256 bytes.
        address: u64 = 0x00[63:8],
        /// It may be written.
        write: bool = 0x04[1],
        /// It may be read.
        read: bool = 0x04[0],
    }

    /// A piece of an indirect key.
    pub struct KlmEntry[16] {
        /// Its length.
        byte_count: u32 = 0x00[31:0],
        /// The key in which it lies.
        key: u32 = 0x04[31:0],
        /// Its address there.
        address: u64 = 0x08[63:0],
    }

    /// The inline result of QUERY_SPECIAL_CONTEXTS.
    pub struct SpecialContexts[8] {
        /// A key for bus addresses, which QPs with `reserved_lkey` may use.
        reserved_lkey: u32 = 0x04[31:0],
    }
}
