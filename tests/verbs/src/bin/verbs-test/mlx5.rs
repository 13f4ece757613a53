// SPDX-License-Identifier: GPL-2.0

//! A card of the mlx5 generation, through its direct verbs.

use crate::{same, Options};
use anyhow::{Context as _, Result};
use rustix::io::Errno;
use std::io;
use verbs::abi::*;
use verbs::sys::MLX5DV_CONTEXT_MASK_SWP;
use verbs::uverbs::{device_node, Plain, Uverbs};
use verbs::{Context, Cq, Pd};

/// Prints what mlx5dv_query_device says of software parsing, when it is asked and when not.
pub fn software_parsing(options: &Options) -> Result<()> {
    let context = Context::open(Some(&options.device))?;
    for (label, mask) in [("asked", MLX5DV_CONTEXT_MASK_SWP), ("not asked", 0)] {
        let found = context.mlx5_attributes(mask.into())?;
        let caps = found.sw_parsing_caps;
        println!(
            "{label}: comp_mask {:#x}, sw_parsing_offloads {:#x}, supported_qpts {:#x}",
            found.comp_mask, caps.sw_parsing_offloads, caps.supported_qpts
        );
    }
    Ok(())
}

fn send<Request: Plain, Reply: Plain>(device: &Uverbs, command: u32) -> Option<io::Error> {
    device
        .command::<Reply>(command, &Request::default(), &[], 0)
        .err()
}

/// Nothing can be made. libibverbs asks for most objects only with a PD, so those are asked raw.
pub fn no_objects(options: &Options) -> Result<()> {
    let context = Context::open(Some(&options.device))?;
    let raw = Uverbs::open(&device_node(&options.device)?)?;
    for (verb, error) in [
        ("alloc_pd", Pd::new(&context).err()),
        ("create_cq", Cq::new(&context, 1).err()),
        (
            "reg_mr",
            send::<ib_uverbs_reg_mr, ib_uverbs_reg_mr_resp>(&raw, IB_USER_VERBS_CMD_REG_MR),
        ),
        (
            "create_qp",
            send::<ib_uverbs_create_qp, ib_uverbs_create_qp_resp>(
                &raw,
                IB_USER_VERBS_CMD_CREATE_QP,
            ),
        ),
        (
            "create_srq",
            send::<ib_uverbs_create_srq, ib_uverbs_create_srq_resp>(
                &raw,
                IB_USER_VERBS_CMD_CREATE_SRQ,
            ),
        ),
    ] {
        let error = error.with_context(|| format!("{verb} worked"))?;
        same!(
            (verb, Errno::from_io_error(&error)),
            (verb, Some(Errno::OPNOTSUPP))
        );
    }
    Ok(())
}
