#!/usr/bin/env bash
# Unpacks Debian 13's Slurm 24.11 into a folder, beside the Slurm that is installed. It needs Debian and patchelf.
# The programs are pointed at the folder's own libraries, so the jobs that they start still see this machine as it is.
set -euo pipefail

folder=${1:-/opt/slurm-24.11}
if [[ -e $folder ]]; then
  exit 0
fi

# The packages come from the mirror that this machine uses for its own release.
source /etc/os-release
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $VERSION_CODENAME" | sed -n 1p)

work=$(mktemp --directory "$folder.XXXXXX")
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"
mkdir -p "$work"/{lists/partial,cache/archives/partial,root/bin}
touch "$work/status"
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >"$work/sources.list"
apt=(
  apt-get -qq
  -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts=-
  -o Dir::State::Lists="$work/lists" -o Dir::State::status="$work/status" -o Dir::Cache="$work/cache"
)
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends slurmctld slurmd slurm-client
for package in "$work"/cache/archives/*.deb; do
  dpkg --extract "$package" "$work/root"
done

cd "$work/root"
libraries=$(dirname usr/lib/*/slurm-wlm)
loader=$(basename "$libraries"/ld-linux-*)
for program in usr/bin/{sbatch,scancel,scontrol,sinfo,squeue,srun} usr/sbin/slurm{ctld,d,stepd}-wlm; do
  copy=bin/$(basename "$program" -wlm)
  cp "$program" "$copy"
  patchelf --set-interpreter "$folder/$libraries/$loader" "$copy"
  # Unlike a RUNPATH, an RPATH also holds for the plugins that a program loads.
  patchelf --force-rpath --set-rpath "$folder/$libraries:$folder/$libraries/slurm-wlm" "$copy"
done
ln -s "$libraries/slurm-wlm" plugins
mv "$work/root" "$folder"
