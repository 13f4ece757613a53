// SPDX-License-Identifier: GPL-2.0

//! Usage: counted-frames FROM TO small|tso COUNT
//!
//! Runs in a guest, and sends frames from one interface to another. Each has a window of the plugin's,
//! which lasts until it has been completed and received. It fails unless GRO joins what TSO has cut.

#[expect(dead_code, reason = "no handler runs here")]
#[path = "../marker.rs"]
mod marker;

use std::error::Error;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::{thread, time::Duration};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const PACKET_VNET_HDR: i32 = 15;
const IPV4: u16 = libc::ETH_P_IP as u16;
const ETHERNET_SIZE: u16 = 14;
/// Of the headers of IPv4 and of TCP.
const HEADER_SIZE: u16 = 20;
const HEADERS: u16 = ETHERNET_SIZE + 2 * HEADER_SIZE;
const SMALL_FRAME: u16 = 64;
const MSS: u16 = 1460;
const SEGMENTS: u16 = 16;

fn check(result: i32) -> io::Result<i32> {
    (result >= 0)
        .then_some(result)
        .ok_or_else(io::Error::last_os_error)
}

fn attribute(link: &str, name: &str) -> io::Result<String> {
    fs::read_to_string(format!("/sys/class/net/{link}/{name}")).map(|text| text.trim().into())
}

/// A packet socket for IPv4 on `link`, which never blocks. Its frames follow a `virtio_net_hdr`.
fn open(link: &str) -> Result<File> {
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: IPV4.to_be(),
        sll_ifindex: attribute(link, "ifindex")?.parse()?,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let (kind, on) = (libc::SOCK_RAW | libc::SOCK_NONBLOCK, 1i32);
    // SAFETY: Each pointer comes with the size of its value, and the descriptor is new.
    unsafe {
        let fd = check(libc::socket(libc::AF_PACKET, kind, 0))?;
        let (on, size) = ((&raw const on).cast(), size_of_val(&on) as u32);
        check(libc::setsockopt(
            fd,
            libc::SOL_PACKET,
            PACKET_VNET_HDR,
            on,
            size,
        ))?;
        let size = size_of_val(&address) as u32;
        check(libc::bind(fd, (&raw const address).cast(), size))?;
        Ok(File::from_raw_fd(fd))
    }
}

/// Whether the driver has yet to free a frame that `socket` has sent.
fn is_sending(socket: &File) -> io::Result<bool> {
    let mut bytes = 0i32;
    // SAFETY: The request writes one `int`.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut bytes) })?;
    Ok(bytes > 0)
}

/// A TCP frame for a host that does not exist, with its `virtio_net_hdr`.
fn frame(from: &str, to: &str, is_tso: bool) -> Result<Vec<u8>> {
    const NEEDS_CHECKSUM: u8 = 1;
    const CHECKSUM_OFFSET: u16 = 16;
    let (payload, mss) = match is_tso {
        true => (SEGMENTS * MSS, MSS),
        false => (SMALL_FRAME - HEADERS, 0),
    };
    let mut frame = vec![NEEDS_CHECKSUM, is_tso.into()];
    let offloads = [HEADERS, mss, HEADERS - HEADER_SIZE, CHECKSUM_OFFSET];
    frame.extend(offloads.into_iter().flat_map(u16::to_ne_bytes));
    for link in [to, from] {
        for byte in attribute(link, "address")?.split(':') {
            frame.push(u8::from_str_radix(byte, 16)?);
        }
    }
    let size = 2 * HEADER_SIZE + payload;
    let ip = [
        0x4500, size, 1, 0x4000, 0x4006, 0, 0xc000, 0x0201, 0xc000, 0x0202,
    ];
    let tcp = [49152, 9, 0, 1, 0, 1, 0x5018, 0xffff, 0, 0];
    frame.extend(
        [IPV4]
            .iter()
            .chain(&ip)
            .chain(&tcp)
            .flat_map(|word| word.to_be_bytes()),
    );
    frame.resize(frame.len() + usize::from(payload), 0);
    Ok(frame)
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args());
    let [_, from, to, kind, count] = &arguments[..] else {
        return Err("usage: counted-frames FROM TO small|tso COUNT".into());
    };
    let (mut sender, mut receiver) = (open(from)?, open(to)?);
    let (frame, mut room) = (frame(from, to, kind == "tso")?, vec![0; 1 << 16]);
    for _ in 0..count.parse()? {
        let received = marker::counted(|| {
            sender.write_all(&frame)?;
            // Waking a reader would be counted as the driver's work.
            let mut received = 0;
            while received == 0 || is_sending(&sender)? {
                thread::sleep(Duration::from_millis(2));
                match receiver.read(&mut room) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    len => received = len?,
                }
            }
            io::Result::Ok(received)
        })?;
        if received != frame.len() {
            return Err(format!("{received} of {} bytes came as one frame", frame.len()).into());
        }
    }
    Ok(())
}
