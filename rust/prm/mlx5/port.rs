// SPDX-License-Identifier: GPL-2.0

//! An InfiniBand port: MAD_IFC, the vport commands that `ib_virt` brings, and its registers.

use crate::layout;

/// A bit of MAD_IFC's modifier: the M_Key is not checked.
pub const MAD_IGNORE_MKEY: u16 = 1 << 0;
/// A bit of MAD_IFC's modifier: the B_Key is not checked.
pub const MAD_IGNORE_BKEY: u16 = 1 << 1;
/// [`PortStatus`]: the port is up.
pub const PORT_UP: u8 = 1;
/// [`PortStatus`]: the port is down.
pub const PORT_DOWN: u8 = 2;

layout! {
    /// MAD_IFC. The payload of both the command and the reply is the MAD.
    pub struct MadIfc[8] {
        /// The SLID of a MAD that came from the fabric. Linux leaves it 0.
        remote_lid: u16 = 0x00[31:16],
        /// The port, from 1.
        port: u8 = 0x00[7:0],
    }

    /// QUERY_HCA_VPORT_CONTEXT, _GID and _PKEY, and MODIFY_HCA_VPORT_CONTEXT.
    pub struct VportQuery[8] {
        /// The port, if the function has two; otherwise 0.
        port: u8 = 0x00[19:16],
        /// The entry of the GID or P_Key table.
        index: u16 = 0x04[15:0],
    }

    /// The payload of MODIFY_HCA_VPORT_CONTEXT, and of QUERY_HCA_VPORT_CONTEXT's reply.
    pub struct HcaVportContext[0x200] {
        /// Which of the GUIDs and the policy a change sets. Only another function's can be set.
        field_select: u32 = 0x00[31:0],
        /// The subnet manager knows of virtual ports.
        sm_virtualization_aware: bool = 0x20[31],
        /// The function has a QP0.
        has_smi: bool = 0x20[30],
        /// It may make raw QPs.
        has_raw: bool = 0x20[29],
        /// Every packet needs a GRH.
        grh_required: bool = 0x20[28],
        /// The physical state, as in PortInfo.
        physical_state: u8 = 0x20[15:12],
        /// 0 for down, 1 for up, 2 to follow the port.
        state_policy: u8 = 0x20[11:8],
        /// The port's state, as in PortInfo.
        port_state: u8 = 0x20[7:4],
        /// The virtual port's state, likewise.
        vport_state: u8 = 0x20[3:0],
        /// The system image's GUID.
        system_image_guid: u64 = 0x28[63:0],
        /// The port's GUID.
        port_guid: u64 = 0x30[63:0],
        /// The node's GUID.
        node_guid: u64 = 0x38[63:0],
        /// PortInfo's CapabilityMask.
        capabilities: u32 = 0x40[31:0],
        /// In a reply, the bits of it that a driver may change; in a change, those that it sets.
        capabilities_select: u32 = 0x44[31:0],
        /// PortInfo's CapabilityMask2.
        capabilities2: u32 = 0x48[31:0],
        /// As `capabilities_select`, for it.
        capabilities2_select: u32 = 0x4c[31:0],
        /// The LID.
        lid: u16 = 0x60[31:16],
        /// PortInfo's InitTypeReply.
        init_type_reply: u8 = 0x60[11:8],
        /// The LMC.
        lmc: u8 = 0x60[7:5],
        /// The subnet's time-out.
        subnet_timeout: u8 = 0x60[4:0],
        /// The subnet manager's LID.
        sm_lid: u16 = 0x64[31:16],
        /// Its service level.
        sm_sl: u8 = 0x64[15:12],
        /// Packets with a bad Q_Key.
        qkey_violations: u16 = 0x68[31:16],
        /// Packets with a bad P_Key.
        pkey_violations: u16 = 0x68[15:0],
    }

    /// The inline result of QUERY_HCA_VPORT_GID.
    pub struct VportGidCount[8] {
        /// The [`VportGid`]s that follow.
        count: u16 = 0x04[31:16],
    }

    /// The payload of QUERY_HCA_VPORT_GID's reply.
    pub struct VportGid[0x10] {
        /// The subnet prefix.
        prefix: u64 = 0x00[63:0],
        /// The GUID.
        guid: u64 = 0x08[63:0],
    }

    /// The payload of QUERY_HCA_VPORT_PKEY's reply.
    pub struct VportPkey[4] {
        /// The P_Key.
        pkey: u16 = 0x00[15:0],
    }

    /// The PCAP register, which sets the capability mask of a port without `ib_virt`.
    pub struct PortCapabilities[0x14] {
        /// The port, from 1.
        port: u8 = 0x00[23:16],
        /// PortInfo's CapabilityMask.
        capabilities: u32 = 0x04[31:0],
    }

    /// The PMTU register. Sizes are in bytes.
    pub struct PortMtu[0x10] {
        /// The port, from 1.
        port: u8 = 0x00[23:16],
        /// The largest that it has.
        max: u16 = 0x04[31:16],
        /// The one asked for.
        admin: u16 = 0x08[31:16],
        /// The one in use.
        operational: u16 = 0x0c[31:16],
    }

    /// The PAOS register.
    pub struct PortStatus[0x10] {
        /// The port, from 1.
        port: u8 = 0x00[23:16],
        /// [`PORT_UP`] or [`PORT_DOWN`], as asked for.
        admin: u8 = 0x00[11:8],
        /// As it is.
        operational: u8 = 0x00[3:0],
        /// A write sets `admin`.
        set_admin: bool = 0x04[31],
    }

    /// The PVLC register. Each field is a count of data VLs, and not PortInfo's code for one.
    pub struct PortLanes[0x10] {
        /// The port, from 1.
        port: u8 = 0x00[23:16],
        /// The lanes that it has.
        supported: u8 = 0x04[3:0],
        /// Those asked for.
        admin: u8 = 0x08[3:0],
        /// Those in use.
        operational: u8 = 0x0c[3:0],
    }
}
