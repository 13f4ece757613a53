// SPDX-License-Identifier: GPL-2.0

//! Checks that the work reached all that the driver can send.
//!
//! The commands and WQE opcodes are those that the driver's source names, so a new one fails the
//! comparison until some work sends it.

use super::transcript::{format, has_ethernet, is_mlx5, Transcript};
use anyhow::{Context, Result};
use prm::{checked::Format, cmd::Opcode};
use regex_lite::Regex;
use std::collections::BTreeSet;
use std::path::Path;

const TAVOR_ONLY: &str = "SYS_EN SYS_DIS QUERY_DDR";
const WITH_ICM: &str =
    "MAP_FA UNMAP_FA RUN_FW SET_ICM_SIZE MAP_ICM_AUX UNMAP_ICM_AUX MAP_ICM UNMAP_ICM";
const CONNECTX_ONLY: &str =
    "MOD_STAT_CFG QUERY_PORT QUERY_HCA SET_NODE SYNC_TPT DIAG_RPRT MAD_DEMUX \
    SENSE_PORT CONFIG_DEV QUERY_IF_STAT \
    SEND_INVALIDATE LSO MASKED_COMPARE_SWAP MASKED_FETCH_ADD FAST_REGISTER LOCAL_INVALIDATE";

/// A card with no Ethernet port gets none of these.
const FOR_ETHERNET: &str = "SENSE_PORT CONFIG_DEV";

const MLX5_ETHERNET_ONLY: &str =
    "QUERY_NIC_VPORT_CONTEXT ALLOC_TRANSPORT_DOMAIN DEALLOC_TRANSPORT_DOMAIN \
    CREATE_TIS DESTROY_TIS CREATE_SQ MODIFY_SQ QUERY_SQ DESTROY_SQ";
const MLX5_INFINIBAND_ONLY: &str = "MAD_IFC ALLOC_XRCD DEALLOC_XRCD ATTACH_TO_MCG DETACH_FROM_MCG \
    CREATE_QP QUERY_QP DESTROY_QP RST2INIT_QP INIT2INIT_QP INIT2RTR_QP RTR2RTS_QP RTS2RTS_QP \
    SQERR2RTS_QP TO_ERR_QP TO_RST_QP CREATE_RMP MODIFY_RMP QUERY_RMP DESTROY_RMP CREATE_XRC_SRQ \
    ARM_XRC_SRQ QUERY_XRC_SRQ DESTROY_XRC_SRQ SEND SEND_IMM SEND_INVALIDATE RDMA_WRITE \
    RDMA_WRITE_IMM RDMA_READ COMPARE_SWAP FETCH_ADD LSO UMR MODIFY_CQ";
/// On mlx5 the kernel's clients have none.
const ATOMICS: &str = "COMPARE_SWAP FETCH_ADD";
const MLX5_VPORT_ONLY: &str =
    "QUERY_HCA_VPORT_CONTEXT MODIFY_HCA_VPORT_CONTEXT QUERY_HCA_VPORT_GID QUERY_HCA_VPORT_PKEY";

/// Those that a reliable QP can make. An unreliable one has SQERR2RTS_QP too.
const TRANSITIONS: [Opcode; 9] = [
    Opcode::RST2INIT_QP,
    Opcode::INIT2INIT_QP,
    Opcode::INIT2RTR_QP,
    Opcode::RTR2RTS_QP,
    Opcode::RTS2RTS_QP,
    Opcode::RTS2SQD_QP,
    Opcode::SQD2SQD_QP,
    Opcode::SQD2RTS_QP,
    Opcode::SQERR2RTS_QP,
];

/// What the driver has no reason to send to `card`.
fn not_for(card: &str) -> Vec<&'static str> {
    let lists: &[&str] = match card {
        "tavor-hidden" => &[WITH_ICM, CONNECTX_ONLY, "ENABLE_LAM"],
        "tavor" | "arbel-compat" => &[WITH_ICM, CONNECTX_ONLY, "ENABLE_LAM WRITE_MTT"],
        "arbel" | "sinai" => &[TAVOR_ONLY, CONNECTX_ONLY, "WRITE_MTT"],
        "connectx2" => &[
            TAVOR_ONLY,
            FOR_ETHERNET,
            "ENABLE_LAM WRITE_MTT QUERY_HCA MAD_DEMUX QUERY_IF_STAT",
        ],
        "connectx3" => &[
            TAVOR_ONLY,
            FOR_ETHERNET,
            "ENABLE_LAM WRITE_MTT QUERY_IF_STAT",
        ],
        // The first has A0 steering and no RoCE, and the others B0.
        "connectx2-en" => &[
            FOR_ETHERNET,
            "GID_TABLE ROCE_ADDRESSES WRITE_MGM QUERY_IF_STAT",
        ],
        "connectx3-en" => &[FOR_ETHERNET, "RQP_CALC ROCE_ADDRESSES"],
        "connectx3-pro-en" => &["SENSE_PORT RQP_CALC GID_TABLE"],
        "connectx3-vpi" => &["CONFIG_DEV RQP_CALC ROCE_ADDRESSES"],
        "connectx4" | "connectx5" => &[MLX5_INFINIBAND_ONLY, MLX5_VPORT_ONLY],
        "connectx5-ib" => &[MLX5_ETHERNET_ONLY, ATOMICS],
        "connectx5-ib-no-umr" => &[
            ATOMICS,
            MLX5_ETHERNET_ONLY,
            MLX5_VPORT_ONLY,
            "QUERY_VPORT_COUNTER SEND_INVALIDATE",
        ],
        _ => &[],
    };
    lists
        .iter()
        .flat_map(|list| list.split_whitespace())
        .collect()
}

/// The names that follow `before` in the driver's `files`.
fn named_in(files: &[&str], before: &str) -> Result<BTreeSet<String>> {
    let pattern = Regex::new(&format!(r"(?m)(?:{before})([A-Z][A-Z0-9_]+)\b"))?;
    let mut names = BTreeSet::new();
    for file in files {
        let path = vm::top().join(Path::new("drivers/infiniband/hw/rhca").join(file));
        let text = std::fs::read_to_string(&path)
            .with_context(|| format!("cannot read {}", path.display()))?;
        names.extend(
            pattern
                .captures_iter(&text)
                .map(|found| found[1].to_owned()),
        );
    }
    Ok(names)
}

/// Each transition of each of the `services`.
fn transitions<'a>(services: &'a [&str]) -> impl Iterator<Item = String> + 'a {
    services.iter().flat_map(|service| {
        let all = &TRANSITIONS[..TRANSITIONS.len() - usize::from(service.ends_with("RC"))];
        all.iter().map(move |opcode| format!("{service} {opcode}"))
    })
}

/// A message for each thing that our driver's transcript lacks.
pub fn gaps(transcript: &Transcript) -> Result<Vec<String>> {
    let card = &*transcript.card;
    let connectx = format(card) == Format::ConnectX;
    let (in_macro, in_code) = (r"^ +(?:\w.*\} )?= ", r"\b(?:Send)?Opcode::");
    let mut wanted = BTreeSet::new();
    if is_mlx5(card) {
        let files = [
            "hw/mlx5/commands.rs",
            "hw/mlx5/cq.rs",
            "hw/mlx5/object.rs",
            "hw/mlx5/qp.rs",
            "hw/mlx5/srq.rs",
            "ib/mlx5/qp_context.rs",
            "ib/mlx5/send.rs",
            "ib/datapath/segments.rs",
        ];
        wanted.extend(named_in(&files, &format!(r"{in_macro}|{in_code}"))?);
        wanted.insert("UMR".into());
        if card.contains("-ib") {
            wanted.extend(
                transitions(&["RC", "UC", "UD", "XRC"]).filter(|name| !name.contains("SQD")),
            );
        }
    } else if has_ethernet(card) {
        // What all ports share is covered on the InfiniBand cards.
        let files = [
            "hw/mlx4/ethernet.rs",
            "hw/mlx4/ethernet/qp.rs",
            "hw/mlx4/ethernet/steering.rs",
            "hw/mlx4/ethernet/tx.rs",
            "hw/mlx4/tables.rs",
        ];
        wanted.extend(named_in(
            &files,
            &format!("{in_macro}|{in_code}|PortSetting::"),
        )?);
        wanted.extend(
            FOR_ETHERNET
                .split(' ')
                .chain(["QUERY_IF_STAT", "ETH"])
                .map(String::from),
        );
        if card.starts_with("connectx3") && card.ends_with("-en") {
            wanted.extend(named_in(
                &["ib/datapath/segments.rs", "ib/mlx4/send.rs"],
                in_code,
            )?);
            wanted.extend(transitions(&["RC", "UC", "UD", "XRC"]));
        }
    } else {
        wanted.extend(named_in(
            &[
                "icm/commands.rs",
                "hw/mlx4/commands.rs",
                "hw/mthca/commands.rs",
            ],
            &format!("{in_macro}|{in_code}"),
        )?);
        let files = [
            "icm/area.rs",
            "ib/qp_state.rs",
            "ib/datapath/segments.rs",
            "ib/mlx4/send.rs",
        ];
        wanted.extend(named_in(&files, in_code)?);
        let services = ["RC", "UC", "UD", "XRC"];
        wanted.extend(transitions(&services[..3 + usize::from(connectx)]));
        wanted
            .extend(["RST2INIT_QP", "INIT2RTR_QP", "RTR2RTS_QP"].map(|name| format!("MLX {name}")));
    }

    let kinds = transcript
        .records()
        .flat_map(|record| record.kind.split([' ', '/']));
    let sent = BTreeSet::from_iter(kinds.chain(transcript.transitions.iter().map(String::as_str)));
    let not_for = not_for(card);
    let is_sent = |name: &str| {
        let opcode = Opcode::ALL
            .iter()
            .find(|opcode| opcode.name() == Some(name));
        let alias = opcode.and_then(|opcode| opcode.connectx_name());
        sent.contains(name) || alias.is_some_and(|alias| sent.contains(alias))
    };
    wanted.retain(|name| !is_sent(name) && !not_for.contains(&&**name));
    Ok(Vec::from_iter(wanted.iter().map(|name| {
        format!("{name}: the driver can send it, and no work made it do so")
    })))
}
