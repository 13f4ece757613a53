// SPDX-License-Identifier: GPL-2.0

//! Sends the extended query_device straight to a uverbs device. See Documentation/query-device.rst.

use anyhow::{ensure, Result};
use serde_json::json;
use std::io::{self, Write};
use std::mem::offset_of;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::process::ExitCode;
use verbs::abi::*;
use verbs::uverbs::{Dialect, Plain, Uverbs};

/// What the reply buffers hold before the call.
const FILL: u8 = 0xa5;
/// How many bytes around each buffer are watched.
const GUARD: usize = 64;

/// Sends the extended query_device straight to a uverbs device, with the reply lengths that you
/// pick, and shows the errno, the fields and the bytes.
#[derive(clap::Parser)]
#[command(name = "query-device")]
struct Options {
    /// The uverbs device
    #[arg(
        short,
        long,
        value_name = "FILE",
        default_value = "/dev/infiniband/uverbs0"
    )]
    device: PathBuf,
    /// Bytes for the core's reply; FIRST-LAST tries each length
    #[arg(long, value_name = "BYTES", default_value = "304", value_parser = lengths)]
    core: RangeInclusive<usize>,
    /// Bytes for the driver's reply; FIRST-LAST tries each length [default: 48, or 112 on mlx5]
    #[arg(long, value_name = "BYTES", value_parser = lengths)]
    driver: Option<RangeInclusive<usize>>,
    /// The request's comp_mask
    #[arg(long, value_name = "N", default_value = "0", value_parser = number)]
    comp_mask: u32,
    /// The request's reserved field
    #[arg(long, value_name = "N", default_value = "0", value_parser = number)]
    reserved: u32,
    /// The driver's part of the request, in 32-bit words; on ConnectX, comp_mask and reserved
    #[arg(long, value_name = "N,N", value_delimiter = ',', value_parser = number)]
    driver_request: Vec<u32>,
    /// Use ioctl even if write could carry the lengths, which it does in units of 8 bytes
    #[arg(long)]
    ioctl: bool,
    /// Send the legacy command instead
    #[arg(long, conflicts_with_all = ["core", "driver", "comp_mask", "reserved", "driver_request", "ioctl"])]
    legacy: bool,
    /// Print one JSON object for each call
    #[arg(long)]
    json: bool,
}

fn number(text: &str) -> Result<u32> {
    Ok(text
        .strip_prefix("0x")
        .map_or(text.parse(), |digits| u32::from_str_radix(digits, 16))?)
}

fn lengths(text: &str) -> Result<RangeInclusive<usize>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let (first, last) = (number(first)?, number(last)?);
    ensure!(
        first <= last && last <= u16::MAX.into(),
        "lengths rise, and are at most {}",
        u16::MAX
    );
    Ok(first as usize..=last as usize)
}

/// The name and value of each listed field of `$type` that lies wholly within `$bytes`.
macro_rules! fields {
    ($bytes:expr, $type:ty: $($($path:ident).+)*) => {{
        let reply = <$type>::from_prefix($bytes);
        let all = [$((
            stringify!($($path).+),
            u64::from(reply.$($path).+),
            offset_of!($type, $($path).+) + size_of_val(&reply.$($path).+),
        )),*];
        let within = all.into_iter().filter(|&(_, _, end)| end <= $bytes.len());
        within.map(|(name, value, _)| (name, value)).collect::<Vec<_>>()
    }};
}

fn core_fields(bytes: &[u8]) -> Vec<(&'static str, u64)> {
    let mut fields = fields!(bytes, ib_uverbs_query_device_resp:
        fw_ver node_guid sys_image_guid max_mr_size page_size_cap vendor_id vendor_part_id hw_ver
        max_qp max_qp_wr device_cap_flags max_sge max_sge_rd max_cq max_cqe max_mr max_pd
        max_qp_rd_atom max_ee_rd_atom max_res_rd_atom max_qp_init_rd_atom max_ee_init_rd_atom
        atomic_cap max_ee max_rdd max_mw max_raw_ipv6_qp max_raw_ethy_qp max_mcast_grp
        max_mcast_qp_attach max_total_mcast_qp_attach max_ah max_fmr max_map_per_fmr max_srq
        max_srq_wr max_srq_sge max_pkeys local_ca_ack_delay phys_port_cnt
    );
    for (_, guid) in fields
        .iter_mut()
        .filter(|(name, _)| name.ends_with("_guid"))
    {
        *guid = u64::from_be(*guid);
    }
    fields.extend(fields!(bytes, ib_uverbs_ex_query_device_resp:
        comp_mask response_length odp_caps.general_caps odp_caps.per_transport_caps.rc_odp_caps
        odp_caps.per_transport_caps.uc_odp_caps odp_caps.per_transport_caps.ud_odp_caps
        timestamp_mask hca_core_clock device_cap_flags_ex rss_caps.supported_qpts
        rss_caps.max_rwq_indirection_tables rss_caps.max_rwq_indirection_table_size max_wq_type_rq
        raw_packet_caps tm_caps.max_rndv_hdr_size tm_caps.max_num_tags tm_caps.flags tm_caps.max_ops
        tm_caps.max_sge cq_moderation_caps.max_cq_moderation_count
        cq_moderation_caps.max_cq_moderation_period max_dm_size xrc_odp_caps
    ));
    fields
}

fn driver_fields(dialect: Dialect, bytes: &[u8]) -> Vec<(&'static str, u64)> {
    match dialect {
        Dialect::Tavor | Dialect::MemFree => Vec::new(),
        Dialect::Mlx4 => fields!(bytes, mlx4_uverbs_ex_query_device_resp:
            comp_mask response_length hca_core_clock_offset max_inl_recv_sz
            rss_caps.rx_hash_fields_mask rss_caps.rx_hash_function tso_caps.max_tso
            tso_caps.supported_qpts
        ),
        Dialect::Mlx5 => fields!(bytes, mlx5_ib_query_device_resp:
            comp_mask response_length tso_caps.max_tso tso_caps.supported_qpts
            rss_caps.rx_hash_fields_mask rss_caps.rx_hash_function cqe_comp_caps.max_num
            cqe_comp_caps.supported_format packet_pacing_caps.supported_qpts
            mlx5_ib_support_multi_pkt_send_wqes flags sw_parsing_caps.sw_parsing_offloads
            sw_parsing_caps.supported_qpts striding_rq_caps.supported_qpts tunnel_offloads_caps
        ),
    }
}

/// One call and what it left in the buffers.
struct Call {
    route: &'static str,
    result: io::Result<()>,
    core: Vec<u8>,
    driver: Vec<u8>,
    guards_intact: bool,
}

fn legacy(device: &Uverbs) -> Call {
    let reply = device.command(
        IB_USER_VERBS_CMD_QUERY_DEVICE,
        &ib_uverbs_query_device::default(),
        &[],
        0,
    );
    let core = reply
        .as_ref()
        .map(|(core, _): &(ib_uverbs_query_device_resp, _)| core.bytes().to_vec());
    Call {
        route: "legacy write",
        core: core.unwrap_or_default(),
        result: reply.map(drop),
        driver: Vec::new(),
        guards_intact: true,
    }
}

fn extended(device: &Uverbs, options: &Options, core: usize, driver: usize) -> Call {
    let request = ib_uverbs_ex_query_device {
        comp_mask: options.comp_mask,
        reserved: options.reserved,
    };
    let driver_data: Vec<_> = options
        .driver_request
        .iter()
        .flat_map(Plain::bytes)
        .copied()
        .collect();
    let ioctl = options.ioctl || (core | driver | driver_data.len()) % 8 != 0;
    // write puts the driver's reply straight after the core's; ioctl leaves room for a guard.
    let core = GUARD..GUARD + core;
    let start = core.end + if ioctl { GUARD } else { 0 };
    let driver = start..start + driver;
    let mut memory = vec![FILL; driver.end + GUARD];

    let command = IB_USER_VERBS_EX_CMD_QUERY_DEVICE;
    let result = if ioctl {
        let (front, back) = memory[..driver.end].split_at_mut(driver.start);
        device.ioctl_extended(
            command,
            request.bytes(),
            &driver_data,
            &mut front[core.clone()],
            back,
        )
    } else {
        device.write_extended(
            command,
            request.bytes(),
            &driver_data,
            &mut memory[core.start..driver.end],
            core.len(),
        )
    };
    let guards = [
        0..core.start,
        core.end..driver.start,
        driver.end..memory.len(),
    ];
    Call {
        route: if ioctl { "ioctl" } else { "write" },
        result,
        guards_intact: guards
            .into_iter()
            .all(|guard| memory[guard].iter().all(|&byte| byte == FILL)),
        core: memory[core].into(),
        driver: memory[driver].into(),
    }
}

fn show(call: &Call, dialect: Dialect, as_json: bool) -> io::Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    let errno = call
        .result
        .as_ref()
        .err()
        .and_then(io::Error::raw_os_error)
        .unwrap_or(0);
    let mut parts = [
        ("core", &call.core, core_fields(&call.core)),
        ("driver", &call.driver, driver_fields(dialect, &call.driver)),
    ];
    if call.result.is_err() {
        parts.iter_mut().for_each(|(_, _, fields)| fields.clear());
    }

    if as_json {
        let mut object =
            json!({ "route": call.route, "errno": errno, "guards_intact": call.guards_intact });
        for (name, bytes, fields) in parts {
            object[name] =
                json!({ "bytes": bytes, "fields": serde_json::Value::from_iter(fields) });
        }
        writeln!(out, "{object}")?;
        return out.flush();
    }

    let outcome = call
        .result
        .as_ref()
        .map_or_else(|error| error.kind().to_string(), |()| "success".into());
    writeln!(out, "route: {}\nerrno: {errno} ({outcome})", call.route)?;
    writeln!(
        out,
        "guard bytes: {}",
        if call.guards_intact {
            "intact"
        } else {
            "OVERWRITTEN"
        }
    )?;
    for (name, bytes, fields) in parts {
        writeln!(out, "{name} reply, {} bytes:", bytes.len())?;
        for (name, value) in fields {
            writeln!(out, "  {name:44} {value:#x} ({value})")?;
        }
        for (row, bytes) in bytes.chunks(16).enumerate() {
            let bytes: Vec<_> = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
            writeln!(out, "  {:04x}: {}", row * 16, bytes.join(" "))?;
        }
    }
    out.flush()
}

fn run(options: Options) -> Result<()> {
    let device = Uverbs::open(&options.device)?;
    if options.legacy {
        return Ok(show(&legacy(&device), device.dialect, options.json)?);
    }
    let whole = match device.dialect {
        Dialect::Mlx5 => size_of::<mlx5_ib_query_device_resp>(),
        _ => size_of::<mlx4_uverbs_ex_query_device_resp>(),
    };
    for core in options.core.clone() {
        for driver in options.driver.clone().unwrap_or(whole..=whole) {
            show(
                &extended(&device, &options, core, driver),
                device.dialect,
                options.json,
            )?;
        }
    }
    Ok(())
}

fn main() -> ExitCode {
    rhca_cli::run(run)
}
