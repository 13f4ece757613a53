// SPDX-License-Identifier: GPL-2.0

//! Module parameters.

use kernel::time::Delta;
use kext::param::Param;
use prm::profile::Request;

kext::module_params! {
    crate::DriverModule;
    /// Use MSI-X if nonzero (default 1)
    pub(crate) MSI_X("msi_x": int = 1, 0o444);
    /// InfiniHost: post commands through the doorbell page if nonzero and offered (default 0)
    pub(crate) FW_CMD_DOORBELL("fw_cmd_doorbell": int = 0, 0o644);
    /// Raise the size of DMA reads to the bus's limit if nonzero (default 0)
    pub(crate) TUNE_PCI("tune_pci": int = 0, 0o444);
    /// ConnectX: use 64-byte completion and event entries if offered (default 1)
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
    /// Memory regions and windows (default 0: InfiniHost 131072, ConnectX 524288)
    NUM_MPT("num_mpt": int = 0, 0o444);
    /// Translation segments (default 0: 1048576, and on ConnectX enough for twice the RAM)
    NUM_MTT("num_mtt": int = 0, 0o444);
    /// Log2 of the entries in a translation segment (default -1: InfiniHost 3, ConnectX 0)
    LOG_MTTS_PER_SEG("log_mtts_per_seg": int = -1, 0o444);
}

/// Long, because a busy card can starve its firmware.
const DEFAULT_TIMEOUT_MS: i32 = 60_000;

/// How long a firmware command may take.
pub(crate) fn command_timeout() -> Delta {
    let asked = CMD_TIMEOUT_MS.get();
    Delta::from_millis(if asked > 0 { asked } else { DEFAULT_TIMEOUT_MS }.into())
}

/// The resources that the administrator asks for.
pub(crate) fn profile() -> Request {
    let count = |param: &Param| u32::try_from(param.get()).ok().filter(|&count| count > 0);
    Request {
        qps: count(&NUM_QP),
        rdb_per_qp: count(&RDB_PER_QP),
        cqs: count(&NUM_CQ),
        srqs: count(&NUM_SRQ),
        mcgs: count(&NUM_MCG),
        mpts: count(&NUM_MPT),
        mtt_segments: count(&NUM_MTT),
        log_mtts_per_segment: u32::try_from(LOG_MTTS_PER_SEG.get()).ok(),
    }
}
