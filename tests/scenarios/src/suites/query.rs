// SPDX-License-Identifier: GPL-2.0

//! The extended query_device, sent raw with every length.

use crate::differences::same;
use crate::session::Session;
use crate::suite::Suite;
use anyhow::{ensure, Context, Result};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::fmt::Write;
use std::ops::Range;
use vm::{Driver, Family};

const EINVAL: i32 = 22;
/// What `query-device` fills the buffers with.
const FILL: u8 = 0xa5;
/// The whole core reply, and where in it `response_length` is.
const CORE_LENGTH: usize = 304;
const RESPONSE_LENGTH: Range<usize> = 180..184;
/// Where each part of ConnectX's reply ends: the header, the clock's offset, the inline size, and
/// the RSS and TSO capabilities.
const DRIVER_ENDS: [usize; 5] = [8, 16, 20, 40, 48];
/// The same for mlx5, up to `sw_parsing_caps`; and then the parts that only `mlx5_ib` has.
const MLX5_ENDS: [usize; 8] = [8, 16, 32, 40, 56, 60, 64, 72];
const MLX5_IB_ENDS: [usize; 5] = [96, 100, 102, 104, 112];

#[derive(Deserialize)]
struct Part {
    bytes: Vec<u8>,
    fields: BTreeMap<String, u64>,
}

#[derive(Deserialize)]
struct Call {
    route: String,
    errno: i32,
    guards_intact: bool,
    core: Part,
    driver: Part,
}

impl Call {
    fn label(&self) -> String {
        format!(
            "{} with {} and {} bytes",
            self.route,
            self.core.bytes.len(),
            self.driver.bytes.len()
        )
    }
}

/// Runs `query-device` once for each of `arguments`.
fn calls(t: &mut Session<'_>, card: usize, arguments: &[&str]) -> Result<Vec<Call>> {
    let mut script = format!(
        "cd {}/infiniband_verbs; node=/dev/infiniband/$(echo *)",
        t.pci(card)
    );
    for arguments in arguments {
        write!(script, "; query-device --json --device $node {arguments}")?;
    }
    let calls: Vec<Call> = t
        .sh(&script)?
        .lines()
        .map(serde_json::from_str)
        .collect::<Result<_, _>>()?;
    ensure!(
        calls.len() >= arguments.len(),
        "only {} calls were made",
        calls.len()
    );
    for call in &calls {
        ensure!(
            call.guards_intact,
            "{}: guard bytes were overwritten",
            call.label()
        );
    }
    Ok(calls)
}

/// A short core reply is the start of the whole one, and a long one is padded with zeros.
fn check_core(call: &Call, whole: &Call) -> Result<()> {
    let length = call.core.bytes.len();
    if call.errno != 0 {
        let cramped = length == 0 || (1..DRIVER_ENDS[0]).contains(&call.driver.bytes.len());
        ensure!(
            cramped && call.core.bytes.iter().all(|&byte| byte == FILL),
            "errno {}",
            call.errno
        );
        return Ok(());
    }
    let mut expected = whole.core.bytes.clone();
    expected[RESPONSE_LENGTH].copy_from_slice(&(length.min(CORE_LENGTH) as u32).to_le_bytes());
    expected.resize(length, 0);
    ensure!(
        call.core.bytes == expected,
        "the core's reply is {:02x?}",
        call.core.bytes
    );
    Ok(())
}

/// A field is filled only if it fits whole, and the rest is zero.
fn check_driver(call: &Call, whole: &Call, ends: &[usize], may_map: bool) -> Result<()> {
    let bytes = &call.driver.bytes;
    if ends.is_empty() {
        ensure!(
            bytes.iter().all(|&byte| byte == 0 || byte == FILL),
            "InfiniHost has no reply, but gave {bytes:02x?}"
        );
        return Ok(());
    }
    let Some(&end) = ends.iter().rfind(|&&end| end <= bytes.len()) else {
        // The comparison of the drivers covers a buffer too short for the header.
        return Ok(());
    };
    let mut expected = whole.driver.bytes[..end].to_vec();
    expected[..4].copy_from_slice(&u32::from(may_map && end >= DRIVER_ENDS[1]).to_le_bytes());
    expected[4..8].copy_from_slice(&(end as u32).to_le_bytes());
    expected.resize(bytes.len(), 0);
    ensure!(
        call.errno == 0 && *bytes == expected,
        "errno {}, and the driver's reply is {bytes:02x?}",
        call.errno
    );
    Ok(())
}

pub fn sweep(t: &mut Session<'_>, card: usize, name: &str) -> Result<String> {
    let family = t.family(card);
    let ends = match (family, t.driver) {
        (Family::InfiniHost, _) => Vec::new(),
        (Family::ConnectX, _) => DRIVER_ENDS.into(),
        (Family::Mlx5, Driver::C) => [&MLX5_ENDS[..], &MLX5_IB_ENDS].concat(),
        (Family::Mlx5, _) => MLX5_ENDS.into(),
    };
    let driver = format!(
        "--driver 0-{}",
        if family == Family::Mlx5 { 128 } else { 64 }
    );
    // Without --ioctl, multiples of 8 go by write.
    let arguments = [
        "",
        "--core 0-320",
        "--core 296-312 --ioctl",
        &driver,
        &format!("{driver} --ioctl"),
    ];
    let calls = calls(t, card, &arguments)?;
    let (whole, may_map) = (&calls[0], name == "connectx3");
    ensure!(
        whole.errno == 0 && whole.core.fields["response_length"] == CORE_LENGTH as u64,
        "no whole reply"
    );
    if name.starts_with("connectx3") {
        let clock = (
            whole.core.fields["timestamp_mask"],
            whole.core.fields["hca_core_clock"],
        );
        ensure!(
            clock == (0xffff_ffff_ffff, 427_000),
            "the mask and the clock are {clock:#x?}"
        );
        let offset = whole.driver.fields["hca_core_clock_offset"];
        ensure!(
            offset == if may_map { 0xf50 } else { 0 },
            "the clock's offset is {offset:#x}"
        );
    }

    let mut seen = String::new();
    for (name, value) in &whole.core.fields {
        writeln!(seen, "{name}: {value}")?;
    }
    for call in &calls {
        check_core(call, whole).with_context(|| call.label())?;
        // mlx4_ib counts max_inl_recv_sz here, though the clock's offset before it does not fit.
        let miscounted = (t.driver, family) == (Driver::C, Family::ConnectX)
            && (12..16).contains(&call.driver.bytes.len());
        if !miscounted {
            check_driver(call, whole, &ends, may_map).with_context(|| call.label())?;
        }
        let reply = match family {
            Family::ConnectX => format!("{:?}", call.driver.fields),
            // The length has been checked, and the other offloads are mlx5_ib's alone.
            Family::Mlx5 => {
                let fields = call.driver.fields.iter();
                let parsing = fields.filter(|(name, _)| name.starts_with("sw_parsing"));
                format!("{:?}", BTreeMap::from_iter(parsing))
            }
            _ => format!("{:02x?}", call.driver.bytes),
        };
        writeln!(seen, "{}: errno {}, {reply}", call.label(), call.errno)?;
    }
    Ok(seen)
}

pub fn bad_requests(t: &mut Session<'_>, card: usize) -> Result<String> {
    let core = [
        "--comp-mask 1",
        "--comp-mask 0x80000000 --ioctl",
        "--reserved 1",
    ];
    for (call, arguments) in calls(t, card, &core)?.iter().zip(core) {
        ensure!(
            call.errno == EINVAL,
            "{arguments} gave errno {}",
            call.errno
        );
        ensure!(
            call.core.bytes.iter().all(|&byte| byte == FILL),
            "{arguments} wrote a reply"
        );
    }
    let driver = ["0,0", "0,0,0,0", "1,0", "0,1", "0,0,0,1", "0"]
        .map(|words| format!("--driver-request {words}"));
    let errnos: Vec<_> = calls(t, card, &driver.each_ref().map(String::as_str))?
        .iter()
        .map(|call| call.errno)
        .collect();
    ensure!(
        errnos[..2] == [0, 0] && !errnos[2..5].contains(&0),
        "{driver:?} gave {errnos:?}"
    );
    let seen = driver
        .iter()
        .zip(errnos)
        .map(|(arguments, errno)| format!("{:?} {arguments}: errno {errno}\n", t.family(card)));
    Ok(Vec::from_iter(seen).concat())
}

pub fn legacy(t: &mut Session<'_>, card: usize) -> Result<()> {
    let calls = calls(t, card, &["--legacy", ""])?;
    let (legacy, extended) = (&calls[0].core, &calls[1].core);
    ensure!(
        legacy.fields.get("vendor_id").is_some_and(|&id| id > 0),
        "the legacy reply is empty"
    );
    ensure!(
        extended.bytes.starts_with(&legacy.bytes),
        "legacy: {:?}\nextended: {:?}",
        legacy.fields,
        extended.fields
    );
    Ok(())
}

pub fn add(suite: &mut Suite, card: usize, name: &'static str) {
    suite.add(format!("query-legacy/{name}"), move |t| legacy(t, card));
    if name == "sinai" || name.starts_with("connectx") {
        suite.compare(format!("query-sweep/{name}"), same, move |t| {
            sweep(t, card, name)
        });
    }
    if name == "sinai" || name == "connectx3" {
        suite.compare(format!("query-requests/{name}"), same, move |t| {
            bad_requests(t, card)
        });
    }
}
