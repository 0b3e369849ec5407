#!/busybox sh
# The guest's first process. The new root is the host's, with every write kept in the guest's RAM.
/busybox mkdir -p /bin /proc /host /changes /next
/busybox mount -t proc none /proc
/busybox --install -s /bin
export PATH=/bin

# Some modules are alternatives that this CPU refuses.
for file in /modules/*; do insmod "$file" 2>/dev/null; done
set -e

mount -t 9p -o trans=virtio,msize=524288,cache=loose,ro root /host
mount -t tmpfs -o mode=0755 none /changes
mkdir /changes/files /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/files,workdir=/changes/work none /next

attach() {  # TYPE SOURCE PLACE [OPTIONS]
  mkdir -p "/next$3"
  mount -t "$1" -o "${4:-rw}" "$2" "/next$3"
}
attach proc none /proc
attach sysfs none /sys
attach cgroup2 none /sys/fs/cgroup nsdelegate
attach devtmpfs none /dev
attach devpts none /dev/pts
attach tmpfs none /dev/shm
attach tmpfs none /run mode=0755
attach 9p exchange /exchange trans=virtio,msize=524288
if [ -b /next/dev/vda ]; then attach ext4 /next/dev/vda /scratch; fi
ln -s /proc/self/fd /next/dev/fd

ifconfig lo up
hostname localhost
exec switch_root /next /bin/sh /exchange/start
