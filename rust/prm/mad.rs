// SPDX-License-Identifier: GPL-2.0

//! Management datagrams, from the InfiniBand specification.

use crate::{codes::codes, layout};

/// The size of every MAD.
pub const MAD_SIZE: usize = 256;
/// The offset of an SMP's 64 bytes of attribute.
pub const SMP_DATA: usize = 64;
/// The offset of a performance MAD's 192 bytes of attribute.
pub const PMA_DATA: usize = 64;
/// In a performance agent's [`ClassPortInfo::capability_mask`]: it has [`PortCountersExtended`].
pub const EXTENDED_COUNTERS: u16 = 1 << 9;
/// The LID that every port answers to.
pub const PERMISSIVE_LID: u16 = 0xffff;
/// Full membership of the default partition.
pub const DEFAULT_PKEY: u16 = 0xffff;
/// The GUIDs in one GUIDInfo.
pub const GUIDS_PER_BLOCK: usize = 8;
/// The P_Keys in one block of the table.
pub const PKEYS_PER_BLOCK: usize = 32;
/// The capability bit of a port that reports extended link speeds.
pub const EXTENDED_SPEEDS: u32 = 1 << 14;

codes! {
    /// A management class.
    pub struct Class(u8) {
        /// Subnet management, routed by LID.
        SUBNET = 0x01,
        /// Subnet administration.
        SUBNET_ADMINISTRATION = 0x03,
        /// Performance management.
        PERFORMANCE = 0x04,
        /// Mellanox's first class.
        VENDOR1 = 0x09,
        /// Mellanox's second class.
        VENDOR2 = 0x0a,
        /// Congestion control.
        CONGESTION = 0x21,
        /// Subnet management, by directed route.
        SUBNET_DIRECTED = 0x81,
    }
}

codes! {
    /// What a MAD asks.
    pub struct Method(u8) {
        /// Read an attribute.
        GET = 0x01,
        /// Write an attribute.
        SET = 0x02,
        /// Report an event.
        TRAP = 0x05,
        /// Stop repeating a trap.
        TRAP_REPRESS = 0x07,
        /// The answer to a get or set.
        GET_RESPONSE = 0x81,
    }
}

codes! {
    /// How a request ended.
    pub struct MadStatus(u16) {
        /// It worked.
        OK = 0x00,
        /// The class or its version is unknown.
        BAD_VERSION = 0x04,
        /// The method is unknown.
        BAD_METHOD = 0x08,
        /// The method does not apply to the attribute.
        BAD_ATTRIBUTE = 0x0c,
        /// A field or the modifier is invalid.
        BAD_VALUE = 0x1c,
    }
}

codes! {
    /// An attribute of subnet management.
    pub struct SubnetAttribute(u16) {
        /// A trap's contents.
        NOTICE = 0x0002,
        /// 64 bytes of text.
        NODE_DESCRIPTION = 0x0010,
        /// [`NodeInfo`].
        NODE_INFO = 0x0011,
        /// [`SwitchInfo`].
        SWITCH_INFO = 0x0012,
        /// A block of GUIDs.
        GUID_INFO = 0x0014,
        /// [`PortInfo`].
        PORT_INFO = 0x0015,
        /// A block of P_Keys.
        PKEY_TABLE = 0x0016,
        /// Four bits for each SL.
        SL_TO_VL = 0x0017,
        /// A block of VL weights.
        VL_ARBITRATION = 0x0018,
        /// The ports of 64 LIDs.
        LINEAR_FORWARDING = 0x0019,
        /// The port masks of 32 multicast LIDs.
        MULTICAST_FORWARDING = 0x001b,
        /// A subnet manager's state.
        SM_INFO = 0x0020,
        /// The port's light.
        LED_INFO = 0x0031,
        /// [`ModuleInfo`](crate::connectx::ModuleInfo).
        MODULE_INFO = 0xff60,
        /// [`MlnxPortInfo`].
        MLNX_PORT_INFO = 0xff90,
    }
}

codes! {
    /// An attribute of performance management.
    pub struct PerformanceAttribute(u16) {
        /// What the agent can do.
        CLASS_PORT_INFO = 0x0001,
        /// [`PortCounters`].
        PORT_COUNTERS = 0x0012,
        /// [`PortCountersExtended`].
        PORT_COUNTERS_EXTENDED = 0x001d,
    }
}

codes! {
    /// A port's logical state.
    pub struct PortState(u8) {
        /// In a set: leave it.
        NO_CHANGE = 0,
        /// No link.
        DOWN = 1,
        /// Only subnet management passes.
        INIT = 2,
        /// It receives data.
        ARMED = 3,
        /// It sends data too.
        ACTIVE = 4,
    }
}

layout! {
    /// The start of every MAD.
    pub struct MadHeader[24] {
        /// 1.
        base_version: u8 = 0x00[31:24],
        /// The management class.
        class: Class = 0x00[23:16],
        /// Its version.
        class_version: u8 = 0x00[15:8],
        /// What is asked.
        method: Method = 0x00[7:0],
        /// Directed route: it is on its way back.
        returning: bool = 0x04[31],
        /// How the request ended.
        status: MadStatus = 0x04[30:16],
        /// Directed route: the current hop.
        hop_pointer: u8 = 0x04[15:8],
        /// Directed route: the number of hops.
        hop_count: u8 = 0x04[7:0],
        /// Matches a response to its request.
        transaction: u64 = 0x08[63:0],
        /// The attribute, numbered within the class.
        attribute: u16 = 0x10[31:16],
        /// Which one, such as a port or a block.
        modifier: u32 = 0x14[31:0],
    }

    /// A subnet management packet.
    pub struct Smp[256] {
        /// The common header.
        header: MadHeader = 0x00,
        /// The management key.
        mkey: u64 = 0x18[63:0],
        /// Directed route: the source's LID.
        dr_slid: u16 = 0x20[31:16],
        /// Directed route: the destination's LID.
        dr_dlid: u16 = 0x20[15:0],
        /// The attribute.
        data: [u8; 64] = 0x40,
        /// Directed route: the port out of each hop.
        initial_path: [u8; 64] = 0x80,
        /// Directed route: the port into each hop.
        return_path: [u8; 64] = 0xc0,
    }

    /// The NodeInfo attribute.
    pub struct NodeInfo[64] {
        /// 1.
        base_version: u8 = 0x00[31:24],
        /// 1.
        class_version: u8 = 0x00[23:16],
        /// 1 for an adapter, 2 for a switch.
        node_type: u8 = 0x00[15:8],
        /// The number of ports.
        num_ports: u8 = 0x00[7:0],
        /// The system image's GUID.
        system_image_guid: u64 = 0x04[63:0],
        /// The node's GUID.
        node_guid: u64 = 0x0c[63:0],
        /// The port's GUID.
        port_guid: u64 = 0x14[63:0],
        /// The size of the P_Key table.
        partition_cap: u16 = 0x1c[31:16],
        /// The device.
        device_id: u16 = 0x1c[15:0],
        /// Its revision.
        revision: u32 = 0x20[31:0],
        /// The port that got the request.
        local_port: u8 = 0x24[31:24],
        /// The vendor's OUI.
        vendor_id: u32 = 0x24[23:0],
    }

    /// The PortInfo attribute.
    pub struct PortInfo[64] {
        /// The management key.
        mkey: u64 = 0x00[63:0],
        /// The subnet prefix.
        gid_prefix: u64 = 0x08[63:0],
        /// The base LID.
        lid: u16 = 0x10[31:16],
        /// The subnet manager's LID.
        sm_lid: u16 = 0x10[15:0],
        /// The capabilities.
        capability_mask: u32 = 0x14[31:0],
        /// The diagnostic code.
        diag_code: u16 = 0x18[31:16],
        /// The M_Key's lease in seconds.
        mkey_lease_period: u16 = 0x18[15:0],
        /// The port that got the request.
        local_port: u8 = 0x1c[31:24],
        /// The widths allowed.
        link_width_enabled: u8 = 0x1c[23:16],
        /// The widths possible.
        link_width_supported: u8 = 0x1c[15:8],
        /// The width in use.
        link_width_active: u8 = 0x1c[7:0],
        /// The speeds possible.
        link_speed_supported: u8 = 0x20[31:28],
        /// The logical state.
        state: PortState = 0x20[27:24],
        /// 2 is Polling, 3 Disabled and 5 LinkUp.
        physical_state: u8 = 0x20[23:20],
        /// The physical state after the link is lost.
        link_down_default: u8 = 0x20[19:16],
        /// What a wrong M_Key may read.
        mkey_protect: u8 = 0x20[15:14],
        /// Log2 of the port's LIDs.
        lmc: u8 = 0x20[10:8],
        /// The speed in use.
        link_speed_active: u8 = 0x20[7:4],
        /// The speeds allowed.
        link_speed_enabled: u8 = 0x20[3:0],
        /// The MTU in use.
        neighbor_mtu: u8 = 0x24[31:28],
        /// The SL to the subnet manager.
        sm_sl: u8 = 0x24[27:24],
        /// The data VLs possible.
        vl_cap: u8 = 0x24[23:20],
        /// What the port asks at initialisation.
        init_type: u8 = 0x24[19:16],
        /// The limit of high-priority traffic.
        vl_high_limit: u8 = 0x24[15:8],
        /// The size of the high-priority table.
        vl_arbitration_high_cap: u8 = 0x24[7:0],
        /// The size of the low-priority table.
        vl_arbitration_low_cap: u8 = 0x28[31:24],
        /// The subnet manager's answer to `init_type`.
        init_type_reply: u8 = 0x28[23:20],
        /// The largest MTU.
        mtu_cap: u8 = 0x28[19:16],
        /// The drops that stall a VL.
        vl_stall_count: u8 = 0x28[15:13],
        /// The life of a packet at the head of a queue.
        hoq_life: u8 = 0x28[12:8],
        /// The data VLs in use.
        operational_vls: u8 = 0x28[7:4],
        /// A switch's partition and raw packet filters.
        enforcement: u8 = 0x28[3:0],
        /// Wrong M_Keys seen.
        mkey_violations: u16 = 0x2c[31:16],
        /// Wrong P_Keys seen.
        pkey_violations: u16 = 0x2c[15:0],
        /// Wrong Q_Keys seen.
        qkey_violations: u16 = 0x30[31:16],
        /// The size of the GUID table.
        guid_cap: u8 = 0x30[15:8],
        /// Clients must register again.
        client_reregister: bool = 0x30[7],
        /// The subnet's delay, as an exponent of 4.096 µs.
        subnet_timeout: u8 = 0x30[4:0],
        /// The agent's delay, likewise.
        response_time: u8 = 0x34[28:24],
        /// The threshold of link errors.
        local_phy_errors: u8 = 0x34[23:20],
        /// The threshold of overruns.
        overrun_errors: u8 = 0x34[19:16],
        /// The credits that the port can use.
        max_credit_hint: u16 = 0x34[15:0],
        /// The link's latency.
        link_round_trip: u32 = 0x38[23:0],
        /// More capabilities.
        capability_mask2: u16 = 0x3c[31:16],
        /// The extended speed in use.
        link_speed_ext_active: u8 = 0x3c[15:12],
        /// The extended speeds possible.
        link_speed_ext_supported: u8 = 0x3c[11:8],
        /// The extended speeds allowed.
        link_speed_ext_enabled: u8 = 0x3c[4:0],
    }

    /// Mellanox's extended port attribute. Bit 0 of a speed is FDR10.
    pub struct MlnxPortInfo[64] {
        /// Which changes retrain the link.
        state_change_enable: u8 = 0x00[7:0],
        /// The speeds possible.
        link_speed_supported: u8 = 0x04[7:0],
        /// The speeds allowed.
        link_speed_enabled: u8 = 0x08[7:0],
        /// The speed in use.
        link_speed_active: u8 = 0x0c[7:0],
    }

    /// The SwitchInfo attribute.
    pub struct SwitchInfo[64] {
        /// The size of the linear forwarding table.
        linear_cap: u16 = 0x00[31:16],
        /// The size of the random forwarding table.
        random_cap: u16 = 0x00[15:0],
        /// The size of the multicast forwarding table.
        multicast_cap: u16 = 0x04[31:16],
        /// The highest LID forwarded.
        linear_top: u16 = 0x04[15:0],
        /// The port of LIDs not in the random table.
        default_port: u8 = 0x08[31:24],
        /// The port of multicast LIDs not in the table.
        default_multicast_primary: u8 = 0x08[23:16],
        /// The same, for packets from that port.
        default_multicast_other: u8 = 0x08[15:8],
        /// A packet's life in the switch.
        life_time: u8 = 0x08[7:3],
        /// A link came or went; a set of 1 clears it.
        port_state_change: bool = 0x08[2],
        /// The LIDs of a port in the random table.
        lids_per_port: u16 = 0x0c[31:16],
        /// The size of an external port's P_Key table.
        partition_cap: u16 = 0x0c[15:0],
        /// Port 0 is a full end port.
        enhanced_port0: bool = 0x10[27],
        /// The highest multicast LID forwarded.
        multicast_top: u16 = 0x10[15:0],
    }

    /// A generic trap.
    pub struct Notice[64] {
        /// Set.
        generic: bool = 0x00[31],
        /// 1 is urgent, 2 security and 4 informational.
        kind: u8 = 0x00[30:24],
        /// The node type.
        producer: u32 = 0x00[23:0],
        /// The trap's number.
        trap: u16 = 0x04[31:16],
        /// The sender's LID.
        issuer_lid: u16 = 0x04[15:0],
        /// Depends on the number.
        details: [u8; 54] = 0x0a,
    }

    /// The ClassPortInfo attribute, which every class but subnet management has.
    ///
    /// `capability_mask2` and `response_time` share a word. Neither can spill into the other, and
    /// [`Layout::overflow`](crate::Layout::overflow) names one that is too wide.
    pub struct ClassPortInfo[72] {
        /// The highest MAD version.
        base_version: u8 = 0x00[31:24],
        /// The highest version of the class.
        class_version: u8 = 0x00[23:16],
        /// What the agent can do.
        capability_mask: u16 = 0x00[15:0],
        /// More of the same.
        capability_mask2: u32 = 0x04[31:5],
        /// The longest wait for a response, as an exponent of 4.096 µs.
        response_time: u8 = 0x04[4:0],
        /// Where to send requests instead.
        redirect: ClassAddress = 0x08,
        /// Where traps go.
        trap: ClassAddress = 0x28,
    }

    /// An address in [`ClassPortInfo`].
    pub struct ClassAddress[32] {
        /// The GID, or zero within the subnet.
        gid: [u8; 16] = 0x00,
        /// The traffic class.
        traffic_class: u8 = 0x10[31:24],
        /// The service level.
        sl: u8 = 0x10[23:20],
        /// The flow label.
        flow_label: u32 = 0x10[19:0],
        /// The LID.
        lid: u16 = 0x14[31:16],
        /// The P_Key.
        pkey: u16 = 0x14[15:0],
        /// The hop limit, for traps.
        hop_limit: u8 = 0x18[31:24],
        /// The QP.
        qpn: u32 = 0x18[23:0],
        /// The Q_Key.
        qkey: u32 = 0x1c[31:0],
    }

    /// The PortCounters attribute. Each counter sticks at its largest value.
    pub struct PortCounters[44] {
        /// The port.
        port: u8 = 0x00[23:16],
        /// In a set: one bit for each counter to clear, in order.
        select: u16 = 0x00[15:0],
        /// Bad symbols.
        symbol_errors: u16 = 0x04[31:16],
        /// Links retrained.
        link_recoveries: u8 = 0x04[15:8],
        /// Links lost.
        link_downs: u8 = 0x04[7:0],
        /// Bad packets received.
        receive_errors: u16 = 0x08[31:16],
        /// Packets that came marked as bad.
        remote_physical_errors: u16 = 0x08[15:0],
        /// Packets with no route.
        switch_relay_errors: u16 = 0x0c[31:16],
        /// Packets not sent.
        transmit_discards: u16 = 0x0c[15:0],
        /// Packets filtered on the way out.
        transmit_constraint_errors: u8 = 0x10[31:24],
        /// Packets filtered on the way in.
        receive_constraint_errors: u8 = 0x10[23:16],
        /// More of `select`.
        select2: u8 = 0x10[15:8],
        /// Bursts of link errors.
        link_integrity_errors: u8 = 0x10[7:4],
        /// Bursts of overruns.
        buffer_overruns: u8 = 0x10[3:0],
        /// SMPs dropped.
        vl15_dropped: u16 = 0x14[15:0],
        /// Data sent, in 4 bytes.
        transmit_words: u32 = 0x18[31:0],
        /// Data received, in 4 bytes.
        receive_words: u32 = 0x1c[31:0],
        /// Packets sent.
        transmit_packets: u32 = 0x20[31:0],
        /// Packets received.
        receive_packets: u32 = 0x24[31:0],
        /// Ticks spent waiting for credits.
        transmit_wait: u32 = 0x28[31:0],
    }

    /// The PortCountersExtended attribute.
    pub struct PortCountersExtended[72] {
        /// The port.
        port: u8 = 0x00[23:16],
        /// In a set: one bit for each counter to clear, in order.
        select: u16 = 0x00[15:0],
        /// Data sent, in 4 bytes.
        transmit_words: u64 = 0x08[63:0],
        /// Data received, in 4 bytes.
        receive_words: u64 = 0x10[63:0],
        /// Packets sent.
        transmit_packets: u64 = 0x18[63:0],
        /// Packets received.
        receive_packets: u64 = 0x20[63:0],
        /// Unicast packets sent.
        unicast_transmit_packets: u64 = 0x28[63:0],
        /// Unicast packets received.
        unicast_receive_packets: u64 = 0x30[63:0],
        /// Multicast packets sent.
        multicast_transmit_packets: u64 = 0x38[63:0],
        /// Multicast packets received.
        multicast_receive_packets: u64 = 0x40[63:0],
    }
}

/// The data of a subnet management packet.
pub type SmpData = [u8; 64];

impl Smp {
    /// A Get of `attribute`, for a port's own agent.
    pub fn get(attribute: SubnetAttribute, modifier: u32) -> Self {
        let header = MadHeader {
            base_version: 1,
            class: Class::SUBNET,
            class_version: 1,
            method: Method::GET,
            attribute: attribute.0,
            modifier,
            ..Default::default()
        };
        Self {
            header,
            ..Default::default()
        }
    }
}
