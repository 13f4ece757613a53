// SPDX-License-Identifier: GPL-2.0

//! Stands in for a broken build of the driver: it indexes out of bounds when it is loaded.

use kernel::prelude::*;

module! {
    type: Broken,
    name: "ib_rhca",
    description: "A module that oopses",
    license: "GPL",
}

struct Broken;

#[inline(never)]
fn look_up(table: &[u8], index: usize) -> u8 {
    table[index] // The oops must name this line.
}

impl kernel::Module for Broken {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        pr_info!("{}\n", look_up(&[1, 2, 3], core::hint::black_box(3)));
        Ok(Self)
    }
}
