// SPDX-License-Identifier: GPL-2.0

//! Binds libibverbs, with its inline functions, libmlx5's query, and the kernel's uverbs ABI.

use std::process::Command;

fn run(line: &str) {
    let mut words = line.split_whitespace();
    let program = words.next().expect("a command");
    let dir = std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR");
    let status = Command::new(program).args(words).current_dir(dir).status();
    assert!(
        status.is_ok_and(|status| status.success()),
        "failed: {line}"
    );
}

fn main() {
    let dir = std::env::var("OUT_DIR").expect("cargo sets OUT_DIR");
    let headers = [
        "ib_user_verbs",
        "ib_user_ioctl_cmds",
        "ib_user_ioctl_verbs",
        "rdma_user_ioctl_cmds",
        "mthca-abi",
        "mlx4-abi",
        "mlx5-abi",
    ];
    let includes = headers
        .map(|header| format!("#include <rdma/{header}.h>\n"))
        .concat();
    std::fs::write(format!("{dir}/abi.h"), includes).expect("OUT_DIR is writable");

    let bindgen =
        "bindgen --rust-target 1.85 --no-prepend-enum-name --with-derive-default --no-layout-tests";
    run(&format!(
        "{bindgen} --allowlist-item _*(ibv|IBV)_.* \
         --allowlist-item mlx5dv_(query_device|context_comp_mask) --experimental --wrap-static-fns \
         --wrap-static-fns-path ./inline --output verbs.rs /usr/include/infiniband/mlx5dv.h"
    ));
    run("gcc -O2 -fPIC -c inline.c");
    run("ar crs libinline.a inline.o");

    run(&format!(
        "{bindgen} --allowlist-file .*/rdma/.* --output abi.rs abi.h"
    ));

    println!("cargo:rustc-link-search={dir}");
    println!("cargo:rustc-link-lib=static=inline");
    println!("cargo:rustc-link-lib=ibverbs");
    println!("cargo:rustc-link-lib=mlx5");
    println!("cargo:rerun-if-changed=build.rs");
}
