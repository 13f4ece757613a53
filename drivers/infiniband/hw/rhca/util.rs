// SPDX-License-Identifier: GPL-2.0

//! Containers that know nothing of a card.

mod bits;
pub(crate) mod buddy;
pub(crate) mod ids;
pub(crate) mod registry;
