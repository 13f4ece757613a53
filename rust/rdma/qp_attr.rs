// SPDX-License-Identifier: GPL-2.0

//! The attributes of a queue pair.

use crate::{
    ah::AhAttr,
    bindings::{self, ib_qp_attr},
    macros::{enumeration, mirror},
    mr::Access,
};
use kernel::prelude::*;

enumeration! {
    /// A queue pair's service.
    pub enum QpType {
        /// QP0.
        Smi = IB_QPT_SMI,
        /// QP1.
        Gsi = IB_QPT_GSI,
        /// Reliable connection.
        Rc = IB_QPT_RC,
        /// Unreliable connection.
        Uc = IB_QPT_UC,
        /// Unreliable datagram.
        Ud = IB_QPT_UD,
        /// The sending end of XRC.
        XrcInitiator = IB_QPT_XRC_INI,
        /// The receiving end of XRC.
        XrcTarget = IB_QPT_XRC_TGT,
        /// Ethernet frames, whose headers its owner writes.
        RawPacket = IB_QPT_RAW_PACKET,
    }
}

impl QpType {
    /// Whether this is QP0 or QP1.
    pub fn is_special(self) -> bool {
        matches!(self, Self::Smi | Self::Gsi)
    }

    /// Whether each send names its destination.
    pub fn is_datagram(self) -> bool {
        self.is_special() || self == Self::Ud
    }
}

enumeration! {
    /// A queue pair's state.
    pub enum QpState {
        /// Reset.
        Reset = IB_QPS_RESET,
        /// Initialised.
        Init = IB_QPS_INIT,
        /// Ready to receive.
        Rtr = IB_QPS_RTR,
        /// Ready to send.
        Rts = IB_QPS_RTS,
        /// Send queue drained, or draining.
        Sqd = IB_QPS_SQD,
        /// Send queue error.
        Sqe = IB_QPS_SQE,
        /// Error.
        Error = IB_QPS_ERR,
    }
}

enumeration! {
    /// The state of path migration.
    pub enum MigrationState {
        /// There is no alternate path to go to.
        Migrated = IB_MIG_MIGRATED,
        /// An alternate path is being agreed.
        Rearm = IB_MIG_REARM,
        /// The alternate path is ready.
        Armed = IB_MIG_ARMED,
    }
}

mirror! {
    /// The sizes of a queue pair.
    pub struct QpCap => ib_qp_cap {
        /// Work requests in the send queue.
        max_send_wr: u32,
        /// Work requests in the receive queue.
        max_recv_wr: u32,
        /// Entries in a gather list.
        max_send_sge: u32,
        /// Entries in a scatter list.
        max_recv_sge: u32,
        /// Bytes that a send can hold itself.
        max_inline_data: u32,
    }
}

/// The alternate path.
#[derive(Clone, Copy, Default)]
pub struct AltPath {
    /// Where it goes, and from which port.
    pub address: AhAttr,
    /// The index of its P_Key.
    pub pkey_index: u16,
    /// Its acknowledgement time-out.
    pub timeout: u8,
}

/// Declares [`QpAttr`]. The members after the semicolon are plain numbers.
macro_rules! attributes {
    (
        $($(#[$meta:meta])* $name:ident: $type:ty,)*
        ;
        $($(#[$plain_meta:meta])* $plain:ident: $plain_type:ty = $raw:ident if $mask:ident,)*
    ) => {
        /// The attributes that a change sets, or that a query knows.
        #[derive(Clone, Copy, Default)]
        pub struct QpAttr {
            $($(#[$meta])* pub $name: Option<$type>,)*
            $($(#[$plain_meta])* pub $plain: Option<$plain_type>,)*
        }

        impl QpAttr {
            fn load_numbers(raw: &ib_qp_attr, mask: u32) -> Result<Self> {
                Ok(Self {
                    $($name: None,)*
                    $($plain: (mask & bindings::$mask != 0)
                        .then(|| raw.$raw.try_into().map_err(|_| EINVAL))
                        .transpose()?,)*
                })
            }

            fn store_numbers(&self, raw: &mut ib_qp_attr) {
                $(raw.$raw = self.$plain.map_or(0, Into::into);)*
            }
        }
    };
}

attributes! {
    /// The remote operations that are allowed.
    access: Access,
    /// The primary path.
    path: AhAttr,
    /// The alternate path.
    alt_path: AltPath,
    ;
    /// The state.
    state: QpState = qp_state if IB_QP_STATE,
    /// The state that the caller takes to be the present one.
    current_state: QpState = cur_qp_state if IB_QP_CUR_STATE,
    /// The state of path migration.
    migration: MigrationState = path_mig_state if IB_QP_PATH_MIG_STATE,
    /// The code of the path's MTU.
    mtu: u8 = path_mtu if IB_QP_PATH_MTU,
    /// The port.
    port: u8 = port_num if IB_QP_PORT,
    /// The index of the P_Key.
    pkey_index: u16 = pkey_index if IB_QP_PKEY_INDEX,
    /// The Q_Key.
    qkey: u32 = qkey if IB_QP_QKEY,
    /// The peer's queue pair.
    dest_qpn: u32 = dest_qp_num if IB_QP_DEST_QPN,
    /// The next sequence number to receive.
    rq_psn: u32 = rq_psn if IB_QP_RQ_PSN,
    /// The next sequence number to send.
    sq_psn: u32 = sq_psn if IB_QP_SQ_PSN,
    /// The acknowledgement time-out.
    timeout: u8 = timeout if IB_QP_TIMEOUT,
    /// Retries after a time-out.
    retry_count: u8 = retry_cnt if IB_QP_RETRY_CNT,
    /// Retries after an RNR NAK.
    rnr_retry: u8 = rnr_retry if IB_QP_RNR_RETRY,
    /// The delay that our RNR NAKs ask for.
    min_rnr_timer: u8 = min_rnr_timer if IB_QP_MIN_RNR_TIMER,
    /// Reads and atomics that we have outstanding.
    max_rd_atomic: u8 = max_rd_atomic if IB_QP_MAX_QP_RD_ATOMIC,
    /// Reads and atomics that we serve at once.
    max_dest_rd_atomic: u8 = max_dest_rd_atomic if IB_QP_MAX_DEST_RD_ATOMIC,
    /// Not 0 to get an event when the send queue has drained.
    notify_drained: u8 = en_sqd_async_notify if IB_QP_EN_SQD_ASYNC_NOTIFY,
}

/// A request to modify a queue pair.
pub struct QpChange {
    /// What it sets.
    pub attr: QpAttr,
    mask: u32,
}

impl QpChange {
    /// # Safety
    ///
    /// The GID attributes of the paths in `mask` are null or valid.
    pub(crate) unsafe fn from_raw(raw: &ib_qp_attr, mask: u32) -> Result<Self> {
        // All that came before rate limits.
        if mask >= bindings::IB_QP_DEST_QPN << 1 {
            return Err(EOPNOTSUPP);
        }
        let mut attr = QpAttr::load_numbers(raw, mask)?;
        if mask & bindings::IB_QP_ACCESS_FLAGS != 0 {
            attr.access = Some(Access(raw.qp_access_flags));
        }
        if mask & bindings::IB_QP_AV != 0 {
            // SAFETY: By the safety requirement.
            attr.path = Some(unsafe { AhAttr::from_raw(&raw.ah_attr) }?);
        }
        if mask & bindings::IB_QP_ALT_PATH != 0 {
            // SAFETY: By the safety requirement.
            let address = unsafe { AhAttr::from_raw(&raw.alt_ah_attr) }?;
            attr.alt_path = Some(AltPath {
                address: AhAttr {
                    port: raw.alt_port_num.try_into()?,
                    ..address
                },
                pkey_index: raw.alt_pkey_index,
                timeout: raw.alt_timeout,
            });
        }
        Ok(Self { attr, mask })
    }

    /// Checks the change against the specification, for a queue pair that is in `state`. Returns
    /// the states that it goes from and to.
    pub fn transition(&self, kind: QpType, state: QpState) -> Result<(QpState, QpState)> {
        let from = self.attr.current_state.unwrap_or(state);
        let to = self.attr.state.unwrap_or(from);
        // SAFETY: The states and the type are in range for the core's table.
        let allowed =
            unsafe { bindings::ib_modify_qp_is_ok(from.into(), to.into(), kind.into(), self.mask) };
        allowed.then_some((from, to)).ok_or(EINVAL)
    }
}

/// What a query reports.
#[derive(Default)]
pub struct QpReport {
    /// The attributes.
    pub attr: QpAttr,
    /// The sizes.
    pub cap: QpCap,
    /// The send queue is still draining.
    pub draining: bool,
    /// Every send gives a completion.
    pub signal_all: bool,
}

impl QpReport {
    pub(crate) fn to_raw(&self) -> ib_qp_attr {
        let mut raw = ib_qp_attr {
            sq_draining: self.draining.into(),
            ..Default::default()
        };
        self.cap.store(&mut raw.cap);
        self.attr.store_numbers(&mut raw);
        raw.cur_qp_state = raw.qp_state;
        raw.qp_access_flags = self.attr.access.map_or(0, Into::into);
        if let Some(path) = self.attr.path {
            raw.ah_attr = path.to_raw();
        }
        if let Some(alt) = self.attr.alt_path {
            raw.alt_ah_attr = alt.address.to_raw();
            raw.alt_port_num = alt.address.port.into();
            raw.alt_pkey_index = alt.pkey_index;
            raw.alt_timeout = alt.timeout;
        }
        raw
    }
}
