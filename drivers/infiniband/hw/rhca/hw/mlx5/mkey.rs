// SPDX-License-Identifier: GPL-2.0

//! mlx5's memory keys (MKEYs), which serve as regions and as windows.

use super::{Kind, Mlx5, Object, PageList};
use crate::prelude::*;
use prm::mlx5::{self as hw, MkeyContext};

/// A key that the card has. The memory that it shows must outlive it.
pub(crate) struct Mkey {
    object: Object,
    variant: u8,
}

impl Mkey {
    fn create(hw: &Mlx5, context: MkeyContext, octwords: u32, pages: &PageList) -> Result<Self> {
        // An index that is used again is then unlikely to have the same key.
        let variant = hw.next_variant.fetch_add(1, Relaxed) as u8;
        let context = MkeyContext {
            local_read: true,
            qpn: hw::ANY_QP,
            variant,
            ..context
        };
        let object = hw
            .objects
            .create(Kind::Mkey, &hw::CreateMkey { context, octwords }, pages)?;
        Ok(Self { object, variant })
    }

    /// Makes a key that has no translations yet, or needs none.
    pub(crate) fn new(hw: &Mlx5, context: MkeyContext) -> Result<Self> {
        Self::create(hw, context, 0, &PageList::default())
    }

    /// Makes a key that shows `pages`.
    pub(crate) fn with_pages(hw: &Mlx5, context: MkeyContext, mut pages: PageList) -> Result<Self> {
        let octwords = pages.pad_to_octwords()?;
        let context = MkeyContext {
            umr_enabled: true,
            access_mode: hw::AccessMode::MTT,
            translation_octwords: octwords,
            log_page_size: pages.log_size + hw::PAGE_SHIFT as u8,
            ..context
        };
        Self::create(hw, context, octwords, &pages)
    }

    pub(crate) fn key(&self) -> u32 {
        (self.object.number << u8::BITS) | u32::from(self.variant)
    }

    /// Destroys the key now. After a failure it lives on.
    pub(crate) fn destroy(&mut self) -> Result {
        let result = self.object.destroy();
        result.map_err(|failure| self.object.engine().report(failure))
    }
}
