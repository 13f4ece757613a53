// SPDX-License-Identifier: GPL-2.0

//! The card as a PCI function: its registers and its reset, and whether it is running or stopped.

mod card;
mod health;
mod state;

pub(crate) use card::{Card, Reset, MEMORY_BAR, REGISTER_BAR, REGISTER_BAR_SIZE, UAR_BAR};
pub(crate) use health::{ErrorBuffer, Health, CATASTROPHIC, NO_ANSWER};
pub(crate) use state::{CardState, StopListener, Watched};
