# Prepares the guest, and starts NFS's daemons: boot.sh DIRECTORY_ON_THE_HOST
# The root is the host's and is read-only, so everything that is written lies on a tmpfs.
set -e
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t tmpfs -o size=90% tmpfs /run
mount -t tmpfs tmpfs /var/lib/nfs
mkdir -p /run/host /run/lib /run/rpcbind /run/rpc_pipefs /var/lib/nfs/sm /var/lib/nfs/sm.bak
mkdir -m 1777 /run/tmp /dev/shm
mount -t tmpfs tmpfs /dev/shm
mount -t hostfs -o "$1" host /run/host

# The host's own exports and mount options must not reach the tests.
for file in /etc/exports /etc/nfs.conf /etc/nfsmount.conf; do
  if [ -e $file ]; then mount --bind /dev/null $file; fi
done
for directory in /etc/exports.d /etc/nfs.conf.d /etc/nfsmount.conf.d; do
  if [ -e $directory ]; then mount -t tmpfs tmpfs $directory; fi
done

ln -s /usr/lib/uml/modules /run/lib/modules
modprobe --dirname /run --all loop nfsd nfsv3 nfsv4
mount -t nfsd nfsd /proc/fs/nfsd
mount -t rpc_pipefs rpc_pipefs /run/rpc_pipefs
hostname server
ip link set lo up

touch /var/lib/nfs/etab
rpcbind
rpc.statd --no-notify
nfsdcld --pipefsdir /run/rpc_pipefs
# The guest has no IPv6, of which mountd complains.
rpc.mountd 2> /run/mountd.log || { cat /run/mountd.log; exit 1; }
# NFS 4 finds each export below one root, which cannot be the host's.
mkdir /run/exports
exportfs -o ro,no_subtree_check,fsid=root 127.0.0.0/8:/run/exports
