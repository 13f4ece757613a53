// SPDX-License-Identifier: GPL-2.0

//! Containers that know nothing of a card.

mod bits;
pub(crate) mod buddy;
pub(crate) mod ids;
pub(crate) mod registry;

pub(crate) use buddy::Buddy;
pub(crate) use ids::Ids;
pub(crate) use registry::{Listed, Registry};
