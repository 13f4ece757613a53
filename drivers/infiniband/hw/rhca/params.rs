// SPDX-License-Identifier: GPL-2.0

//! The module's parameters, and the checks of their values.

use crate::prelude::*;
use core::fmt;
use kext::param::Param;
use prm::profile::Request;

kext::module_params! {
    crate::DriverModule;
    /// 0: INTx. 1: MSI-X. More: at most so many MSI-X vectors for each card (default 1)
    MSI_X("msi_x": int = 1, 0o444);
    /// InfiniHost: 1 bypasses the HCR where the firmware has command doorbells (default 0)
    pub(crate) FW_CMD_DOORBELL("fw_cmd_doorbell": int = 0, 0o644);
    /// 1 gives the card the longest DMA reads that its bus allows (default 0)
    pub(crate) TUNE_PCI("tune_pci": int = 0, 0o444);
    /// ConnectX: use 64-byte CQEs and EQEs if offered (default 1)
    pub(crate) ENABLE_64B_CQE_EQE("enable_64b_cqe_eqe": bint = 1, 0o444);
    /// Restart a card that has died if nonzero (default 1)
    pub(crate) INTERNAL_ERR_RESET("internal_err_reset": int = 1, 0o644);
    /// Milliseconds to wait for a firmware command (default 60000)
    CMD_TIMEOUT_MS("cmd_timeout_ms": int = DEFAULT_TIMEOUT_MS, 0o644);
    /// Queue pairs (default 0: InfiniHost 65536, ConnectX 262144)
    NUM_QP("num_qp": int = 0, 0o444);
    /// Reads and atomics that a queue pair serves at once (default 0: InfiniHost 4, ConnectX 16)
    RDB_PER_QP("rdb_per_qp": int = 0, 0o444);
    /// Completion queues (default 0: 65536)
    NUM_CQ("num_cq": int = 0, 0o444);
    /// Shared receive queues (default 0: InfiniHost the firmware's limit, ConnectX 65536)
    NUM_SRQ("num_srq": int = 0, 0o444);
    /// Multicast groups (default 0: 8192)
    NUM_MCG("num_mcg": int = 0, 0o444);
    /// MPT entries, for regions and windows (default 0: InfiniHost 131072, ConnectX 524288)
    NUM_MPT("num_mpt": int = 0, 0o444);
    /// MTT segments (default 0: 1048576, and on ConnectX enough for twice the RAM)
    NUM_MTT("num_mtt": int = 0, 0o444);
    /// Log2 of the entries in an MTT segment (default -1: InfiniHost 3, ConnectX 0)
    LOG_MTTS_PER_SEG("log_mtts_per_seg": int = -1, 0o444);
}

kext::module_param_array! {
    crate::DriverModule;
    /// ConnectX: each port's type, 1 for InfiniBand or 2 for Ethernet (default 0: the firmware's)
    PORT_TYPE_ARRAY("port_type_array": [int; 2] = 0, 0o444);
}

/// Long, because a busy card can starve its firmware.
const DEFAULT_TIMEOUT_MS: i32 = 60_000;

/// A value that no card can have.
pub(crate) struct OutOfRange {
    name: &'static str,
    value: i32,
}

impl fmt::Display for OutOfRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={} is out of range", self.name, self.value)
    }
}

/// Says that `default` stands in for a bad value.
fn replace(name: &'static str, value: i32, default: i32) -> i32 {
    let bad = OutOfRange { name, value };
    pr_warn!("{}\n", format_args!("{bad}; using {default}"));
    default
}

/// How long a firmware command may take.
pub(crate) fn command_timeout() -> Delta {
    /// It can be written at any time, and each bad value gets one line.
    static LAST_BAD: Atomic<i32> = Atomic::new(DEFAULT_TIMEOUT_MS);
    let millis = match CMD_TIMEOUT_MS.get() {
        good @ 1.. => good,
        bad if LAST_BAD.xchg(bad, Relaxed) == bad => DEFAULT_TIMEOUT_MS,
        bad => replace("cmd_timeout_ms", bad, DEFAULT_TIMEOUT_MS),
    };
    Delta::from_millis(millis.into())
}

/// The most MSI-X vectors that a card may have, at least 2; `None` for INTx.
pub(crate) fn msi_x_vectors() -> Option<u32> {
    let asked = match MSI_X.get() {
        bad @ ..0 => replace("msi_x", bad, 1),
        good => good,
    };
    match asked {
        0 => None,
        1 => Some(u32::MAX),
        most => Some(most.unsigned_abs()),
    }
}

/// Whether the administrator wants Ethernet on `port`, or else InfiniBand; `None` for no wish.
pub(crate) fn wants_ethernet(port: u8) -> Option<bool> {
    let all = PORT_TYPE_ARRAY.each_ref().map(Param::get);
    let asked = match *all.get(usize::from(port).checked_sub(1)?)? {
        // `mlx4_core` takes these two values for InfiniBand on both ports.
        _ if all == [0, 1] => 1,
        good @ 0..=2 => good,
        bad => replace("port_type_array", bad, 0),
    };
    (asked != 0).then_some(asked == 2)
}

/// The resources that the administrator asks for.
pub(crate) fn profile() -> Result<Request, OutOfRange> {
    let read = |name, param: &Param, unset| match param.get() {
        value if value == unset => Ok(None),
        value @ 0.. => Ok(Some(value.unsigned_abs())),
        value => Err(OutOfRange { name, value }),
    };
    Ok(Request {
        qps: read("num_qp", &NUM_QP, 0)?,
        rdb_per_qp: read("rdb_per_qp", &RDB_PER_QP, 0)?,
        cqs: read("num_cq", &NUM_CQ, 0)?,
        srqs: read("num_srq", &NUM_SRQ, 0)?,
        mcgs: read("num_mcg", &NUM_MCG, 0)?,
        mpts: read("num_mpt", &NUM_MPT, 0)?,
        mtt_segments: read("num_mtt", &NUM_MTT, 0)?,
        log_mtts_per_segment: read("log_mtts_per_seg", &LOG_MTTS_PER_SEG, -1)?,
    })
}
