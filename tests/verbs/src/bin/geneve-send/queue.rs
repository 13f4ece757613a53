// SPDX-License-Identifier: GPL-2.0

//! The calls to libibverbs and libmlx5, as a C program would make them. No object is destroyed, so
//! each is live until the program ends.

use anyhow::{ensure, Context as _, Result};
use std::ffi::{c_int, CStr};
use std::io;
use std::ptr::null_mut;
use std::rc::Rc;
use std::time::{Duration, Instant};
use verbs::{sys::*, Buffer};

/// Room for all the headers of an LSO send, which lie in its WQE.
const MAX_HEADERS: u16 = 128;
const MAX_FRAME: usize = 8192;
const PATIENCE: Duration = Duration::from_secs(30);

/// The object that `call` has made.
fn made<T>(call: &'static str, object: *mut T) -> Result<*mut T> {
    ensure!(!object.is_null(), "{call}: {}", io::Error::last_os_error());
    Ok(object)
}

fn succeeded(call: &'static str, errno: c_int) -> Result<()> {
    let error = io::Error::from_raw_os_error(errno);
    ensure!(errno == 0, "{call}: {error}");
    Ok(())
}

pub struct Device(*mut ibv_context);

impl Device {
    /// Opens the device `name`, or the first one.
    pub fn open(name: Option<&str>) -> Result<Self> {
        let mut count = 0;
        // SAFETY: The list holds `count` devices, whose names are C strings.
        unsafe {
            let list = made("ibv_get_device_list", ibv_get_device_list(&mut count))?;
            let mut devices = std::slice::from_raw_parts(list, count as usize).iter();
            let device = devices.find(|&&device| {
                let own = CStr::from_ptr(ibv_get_device_name(device));
                name.is_none_or(|name| name.as_bytes() == own.to_bytes())
            });
            let device = device.context("there is no such RDMA device")?;
            made("ibv_open_device", ibv_open_device(*device)).map(Self)
        }
    }

    pub fn software_parsing(&self) -> Result<mlx5dv_sw_parsing_caps> {
        let mut attributes = mlx5dv_context {
            comp_mask: MLX5DV_CONTEXT_MASK_SWP.into(),
            ..Default::default()
        };
        // SAFETY: The context is live, and libmlx5 refuses another provider's.
        let errno = unsafe { mlx5dv_query_device(self.0, &mut attributes) };
        succeeded("mlx5dv_query_device", errno).map(|()| attributes.sw_parsing_caps)
    }
}

/// A raw packet QP that sends one frame at a time.
pub struct Queue {
    qp: *mut ibv_qp_ex,
    cq: *mut ibv_cq,
    buffer: Rc<Buffer>,
    lkey: u32,
}

impl Queue {
    pub fn new(&Device(context): &Device) -> Result<Self> {
        let buffer = Buffer::new(MAX_FRAME)?;
        // SAFETY: Each call gets live objects, and the card only reads the buffer.
        unsafe {
            let pd = made("ibv_alloc_pd", ibv_alloc_pd(context))?;
            let mr = ibv_reg_mr(pd, buffer.address() as _, buffer.size(), 0);
            let lkey = (*made("ibv_reg_mr", mr)?).lkey;
            let cq = ibv_create_cq(context, 1, null_mut(), null_mut(), 0);
            let cq = made("ibv_create_cq", cq)?;

            let mut common = ibv_qp_init_attr_ex {
                qp_type: IBV_QPT_RAW_PACKET,
                send_cq: cq,
                recv_cq: cq,
                // It has no receive queue.
                cap: ibv_qp_cap {
                    max_send_wr: 1,
                    max_send_sge: 1,
                    ..Default::default()
                },
                comp_mask: IBV_QP_INIT_ATTR_PD
                    | IBV_QP_INIT_ATTR_MAX_TSO_HEADER
                    | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
                pd,
                max_tso_header: MAX_HEADERS,
                send_ops_flags: (IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_TSO).into(),
                ..Default::default()
            };
            let mut mlx5 = mlx5dv_qp_init_attr {
                comp_mask: MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS.into(),
                send_ops_flags: MLX5DV_QP_EX_WITH_RAW_WQE.into(),
                ..Default::default()
            };
            let qp = mlx5dv_create_qp(context, &mut common, &mut mlx5);
            let qp = made("mlx5dv_create_qp", qp)?;

            for (qp_state, mask) in [
                (IBV_QPS_INIT, IBV_QP_STATE | IBV_QP_PORT),
                (IBV_QPS_RTR, IBV_QP_STATE),
                (IBV_QPS_RTS, IBV_QP_STATE),
            ] {
                let mut change = ibv_qp_attr {
                    qp_state,
                    port_num: 1,
                    ..Default::default()
                };
                succeeded("ibv_modify_qp", ibv_modify_qp(qp, &mut change, mask as i32))?;
            }
            Ok(Self {
                qp: ibv_qp_to_qp_ex(qp),
                cq,
                buffer,
                lkey,
            })
        }
    }

    pub fn number(&self) -> u32 {
        // SAFETY: The QP is live.
        unsafe { (*self.qp).qp_base.qp_num }
    }

    /// Copies the next send's `bytes` to where the card can read them.
    pub fn stage(&self, bytes: &[u8]) -> ibv_sge {
        self.buffer.write(0, bytes);
        ibv_sge {
            addr: self.buffer.address(),
            length: bytes.len() as u32,
            lkey: self.lkey,
        }
    }

    /// Posts a WQE that asks for a completion, and waits for that.
    pub fn send_wqe(&self, wqe: &[u8]) -> Result<()> {
        let size = usize::from(wqe[7]) * crate::SEGMENT_UNIT;
        assert_eq!(size, wqe.len(), "the control segment has the WQE's size");
        // SAFETY: The QP is live, and libmlx5 copies as many bytes as `wqe` has.
        unsafe {
            ibv_wr_start(self.qp);
            mlx5dv_wr_raw_wqe(mlx5dv_qp_ex_from_ibv_qp_ex(self.qp), wqe.as_ptr().cast());
        }
        self.complete()
    }

    /// Sends a frame whose headers the card finds by itself. They end at `data`.
    pub fn send_by_verbs(&self, frame: &[u8], data: usize, mss: u16) -> Result<()> {
        let (headers, rest) = frame.split_at(if mss == 0 { 0 } else { data });
        let entry = self.stage(rest);
        // SAFETY: The QP is live, and libmlx5 only reads the headers and the buffer.
        unsafe {
            ibv_wr_start(self.qp);
            (*self.qp).wr_flags = IBV_SEND_SIGNALED | IBV_SEND_IP_CSUM;
            match mss {
                0 => ibv_wr_send(self.qp),
                _ => ibv_wr_send_tso(self.qp, headers.as_ptr() as _, data as u16, mss),
            }
            ibv_wr_set_sge(self.qp, entry.lkey, entry.addr, entry.length);
        }
        self.complete()
    }

    /// Rings the doorbell for the send that has been started, and waits for its completion.
    fn complete(&self) -> Result<()> {
        let (mut completion, deadline) = (ibv_wc::default(), Instant::now() + PATIENCE);
        // SAFETY: The queues are live, there is room for one completion, and any status has a
        // static C string.
        unsafe {
            succeeded("ibv_wr_complete", ibv_wr_complete(self.qp))?;
            loop {
                match ibv_poll_cq(self.cq, 1, &mut completion) {
                    0 => ensure!(Instant::now() < deadline, "the send did not complete"),
                    1 => break,
                    error => anyhow::bail!("ibv_poll_cq returned {error}"),
                }
                std::thread::sleep(Duration::from_millis(1));
            }
            let status = CStr::from_ptr(ibv_wc_status_str(completion.status)).to_string_lossy();
            let sent = completion.status == IBV_WC_SUCCESS;
            ensure!(sent, "the send failed: {status}");
        }
        Ok(())
    }
}
