#!/bin/bash
# Fills the current directory with the guest's disk, its kernel and SSH key, and the base of the test image.
# It needs root and a mount namespace of its own. It starts no service.
set -euo pipefail
export DEBIAN_FRONTEND=noninteractive LC_ALL=C

inside() { chroot root "$@"; }
install_packages() { inside apt-get install -y -qq --no-install-recommends -o Dpkg::Options::=--force-unsafe-io "$@"; }

debootstrap --variant=minbase trixie root "${DEBIAN_MIRROR:-http://deb.debian.org/debian}"
printf '#!/bin/sh\nexit 101\n' | install /dev/stdin root/usr/sbin/policy-rc.d

# The image's base holds what python:3.13-slim does: Debian less its documentation, with Python and pip.
install_packages python3 python3-pip
printf '[global]\nno-index = true\nfind-links = /wheels\n' > root/etc/pip.conf
tar -C root -cf base.tar --exclude='./dev/*' --exclude='./var/cache/apt/*' --exclude='./var/lib/apt/lists/*' \
    --exclude='./usr/share/doc/*' --exclude='./usr/share/man/*' --exclude='./usr/share/info/*' \
    --exclude='./usr/share/locale/*' --exclude=__pycache__ .

mount -t proc proc root/proc
install_packages systemd systemd-sysv dbus kmod iproute2 iptables openssh-server \
    containerd containernetworking-plugins buildah netavark
# The cloud kernel reads an NVMe disk with ext4 unaided, so it is unpacked and not installed: no initramfs is made.
kernel=$(inside apt-cache depends linux-image-cloud-amd64 | awk '/Depends: linux-image/ {print $2}')
inside apt-get download -qq "$kernel"
dpkg-deb --fsys-tarfile root/linux-image-*.deb | tar -C root -x --keep-directory-symlink
inside depmod "${kernel#linux-image-}"
mv root/boot/vmlinuz-* vmlinuz

ssh-keygen -q -t ed25519 -N '' -C '' -f key
install -D -m 600 key.pub root/root/.ssh/authorized_keys
echo "guest $(cat root/etc/ssh/ssh_host_ed25519_key.pub)" > known_hosts

# There is no default route and no name server: the guest can reach QEMU's own network and nothing else.
: > root/etc/resolv.conf
echo guest > root/etc/hostname
echo '127.0.0.1 localhost guest' > root/etc/hosts
cat > root/etc/systemd/system/qemu-network.service <<UNIT
[Service]
Type=oneshot
ExecStart=modprobe -a virtio_pci virtio_net
ExecStart=ip address add 10.0.2.15/24 dev eth0
ExecStart=ip link set eth0 up
[Install]
WantedBy=multi-user.target
UNIT
inside systemctl enable qemu-network.service
inside systemctl disable containerd.service
inside systemctl mask getty.target apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer fstrim.timer
inside apt-get clean
umount root/proc

mke2fs -q -t ext4 -d root root.img 8G
rm -rf --one-file-system root
