// SPDX-License-Identifier: GPL-2.0

//! A port's type, link and cable, and the commands that it refuses.

use super::{nic::open, A0, B0};
use crate::{
    fabric::{FarEnd, Options},
    stats::Rule,
    tests::host::{Host, OUTBOX},
};
use prm::{
    cmd::{Opcode, Status},
    connectx::*,
    event::{EventType, PORT_ACTIVE, PORT_DOWN},
    mad::{Class, MadHeader, Method, Smp, SubnetAttribute},
    Layout,
};

const VPI: &str = "connectx3-vpi";

fn card(name: &str) -> Host {
    open(name, 1, &Options::default())
}

fn query(host: &mut Host, port: u32) -> QueryPort {
    host.must(Opcode::QUERY_PORT, port, &[]);
    host.get(OUTBOX)
}

fn changes(host: &mut Host) -> Vec<u8> {
    let events = host.events().into_iter();
    let changes = events.filter(|event| event.kind == EventType::PORT_CHANGE);
    changes.map(|event| event.subtype).collect()
}

#[test]
fn each_port_has_its_own_address_and_link() {
    let host = &mut card(B0);
    let macs = [1, 2].map(|port| query(host, port).mac);
    assert_eq!(macs, [0x0002_c900_1001, 0x0002_c900_1002]);
    [1, 2, 1].into_iter().for_each(|port| host.start_port(port));
    assert_eq!(changes(host), [PORT_ACTIVE; 2]);
    host.fabric.set_cable(0, 2, false).unwrap();
    assert_eq!([1, 2].map(|port| query(host, port).link_up), [true, false]);
    host.must(Opcode::CLOSE_IB, 1, &[]);
    assert_eq!(changes(host), [PORT_DOWN; 2]);
}

#[test]
fn a_port_senses_its_cable_and_has_a_link_only_as_that_type() {
    let host = &mut card(VPI);
    let sense = |host: &mut Host, port| host.immediate(Opcode::SENSE_PORT, 0, port, 0).out_param;
    let both = [1, 2].map(|port| sense(host, port));
    assert_eq!(both, [PORT_TYPE_IB, PORT_TYPE_ETHERNET]);
    host.start_port(2);
    assert!(query(host, 2).link_up);
    host.fabric.move_cable(0, 2, FarEnd::Ib).unwrap();
    assert!(sense(host, 2) == PORT_TYPE_IB && !query(host, 2).link_up);

    for opcode in [Opcode::CLOSE_IB, Opcode::SET_IB, Opcode::INIT_IB] {
        host.must(opcode, 2, &[]);
    }
    assert!(query(host, 2).link_up);
    host.fabric.move_cable(0, 2, FarEnd::Eth).unwrap();
    assert!(sense(host, 2) == PORT_TYPE_ETHERNET && !query(host, 2).link_up);
    host.fabric.set_cable(0, 2, false).unwrap();
    assert_eq!(sense(host, 2), PORT_TYPE_NONE);
}

#[test]
fn a_port_refuses_what_no_driver_sends() {
    type Mistake = fn(&mut Host) -> Status;
    fn general(host: &mut Host, general: PortGeneral) -> Status {
        host.set_ethernet(1, PortSetting::GENERAL, &general.encode())
    }
    let mistakes: [(&str, Rule, Mistake); 10] = [
        ("connectx2", Rule::Parameter, |host| {
            general(host, Default::default())
        }),
        (B0, Rule::Parameter, |host| {
            host.command(Opcode::SET_IB, 1, &[])
        }),
        (B0, Rule::Order, |host| {
            host.command(Opcode::INIT_IB, 1, &[])
        }),
        (VPI, Rule::Order, |host| {
            host.start_port(1);
            host.command(Opcode::SET_IB, 1, &[])
        }),
        (B0, Rule::ReservedField, |host| {
            host.set_ethernet(1, PortSetting::GENERAL, &[0x80])
        }),
        (B0, Rule::Parameter, |host| {
            let roce = PortGeneral {
                set_roce_mode: true,
                ..Default::default()
            };
            general(host, roce)
        }),
        (B0, Rule::Parameter, |host| {
            host.set_ethernet(1, PortSetting::RQP_CALC, &[])
        }),
        (A0, Rule::Parameter, |host| {
            host.set_ethernet(1, PortSetting::GID_TABLE, &[])
        }),
        (B0, Rule::Parameter, |host| {
            let (valid, vlan) = (true, 5);
            let first = VlanEntry { valid, vlan }.encode();
            host.set_ethernet(1, PortSetting::VLAN_TABLE, &first)
        }),
        (A0, Rule::Parameter, |host| {
            let done = host.modified(Opcode::WRITE_MGM, WRITE_MCG_DEFAULT, 1 << 16, &[]);
            done.control.status
        }),
    ];
    for (number, (name, rule, mistake)) in mistakes.into_iter().enumerate() {
        let mut host = card(name);
        assert_ne!(mistake(&mut host), Status::OK, "{number}");
        assert_eq!(host.rules(), [rule], "{number}");
    }
}

fn read_module(host: &mut Host, offset: u16, size: u16) -> Result<Vec<u8>, ModuleError> {
    let header = MadHeader {
        base_version: 1,
        class: Class::SUBNET,
        class_version: 1,
        method: Method::GET,
        attribute: SubnetAttribute::MODULE_INFO.0,
        ..Default::default()
    };
    let data = ModuleInfo {
        i2c_address: I2C_IDENTITY,
        offset,
        size,
        ..Default::default()
    };
    let request = Smp {
        header,
        data: data.encode(),
        ..Default::default()
    };
    host.must(Opcode::MAD_IFC, 1, &request.encode());
    let reply: Smp = host.get(OUTBOX);
    match reply.header.status.0 >> 8 {
        0 => Ok(ModuleInfo::decode(&reply.data).data[..size.into()].to_vec()),
        error => Err(ModuleError(error as u8)),
    }
}

#[test]
fn a_cable_has_an_eeprom_while_it_is_plugged_in() {
    for (name, id, vendor) in [(B0, ModuleId::SFP, 20), (VPI, ModuleId::QSFP_PLUS, 148)] {
        let host = &mut card(name);
        assert_eq!(read_module(host, 0, 1), Ok(vec![id.0]));
        assert_eq!(read_module(host, vendor, 7), Ok(b"hcasim ".into()));
        for (offset, size) in [(250, 7), (0, 0), (0, 49)] {
            assert_eq!(read_module(host, offset, size), Err(ModuleError::BAD_RANGE));
        }
        host.fabric.set_cable(0, 1, false).unwrap();
        assert_eq!(read_module(host, 0, 1), Err(ModuleError::NOT_CONNECTED));
    }
}
