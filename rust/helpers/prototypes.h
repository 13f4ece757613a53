/* SPDX-License-Identifier: GPL-2.0 */

/* Only Rust calls these, so they have no prototypes. */
__diag_ignore_all("-Wmissing-prototypes", "called from Rust");
__diag_ignore_all("-Wmissing-declarations", "called from Rust");
