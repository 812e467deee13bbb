# shellcheck shell=bash
# Builds the lab's container images from the programs that it has unpacked, so that nothing has to be pulled.

IDLE='["sh","-c","trap exit TERM; sleep 2000000 & wait"]'

add_busybox() { # DIR
  local applet
  mkdir -p "$1/bin"
  mkdir -m 1777 "$1/tmp"
  cp "$TOOLS/busybox/bin/busybox" "$1/bin/"
  for applet in $("$1/bin/busybox" --list | grep -vx busybox); do ln -s busybox "$1/bin/$applet"; done
}

# Copies the libraries that the programs need from the root folder ROOT to DIR.
add_libraries() { # DIR ROOT PROGRAM...
  local dir=$1 root=$2
  shift 2
  # shellcheck disable=SC2016 # the inner shell expands it
  chroot "$root" sh -c 'ldd "$@" | grep -o "[[:space:]]/[^ ]*" | cut -c2- | sort -u | tar -chPT - --transform s,^/,,' sh "$@" |
    tar -C "$dir" -x
}

add_postgres() { # DIR
  local root=$TOOLS/postgres programs=/usr/lib/postgresql/15/bin
  unpack_postgres
  mkdir -p "$1"/{etc,usr/local}
  tar -C "$root" -c --exclude=bitcode --exclude=man usr/lib/postgresql usr/share/postgresql | tar -C "$1" -x
  ln -s "$programs" "$1/usr/local/bin"
  add_libraries "$1" / "$root$programs"/{postgres,initdb,psql}
  echo postgres:x:999:999::/tmp:/bin/sh >"$1/etc/passwd"
}

# Moves FILE into the blobs of the OCI layout LAYOUT, and prints the fields that point to it.
add_blob() { # LAYOUT FILE MEDIA-TYPE
  local digest
  digest=$(sha256sum <"$2" | cut -d' ' -f1)
  printf '"mediaType":"application/vnd.oci.image.%s","digest":"sha256:%s","size":%s' "$3" "$digest" "$(stat -c %s "$2")"
  mv "$2" "$1/blobs/sha256/$digest"
}

# Prints an OCI archive of one image, whose only layer is DIR, and removes DIR.
pack_image() { # DIR COMMAND-AS-JSON NAME...
  local dir=$1 command=$2 layout=$1.oci layer config manifest name entries=
  shift 2
  mkdir -p "$layout/blobs/sha256"
  chmod 755 "$dir"
  tar -C "$dir" -cf "$layout/file" .
  layer=$(add_blob "$layout" "$layout/file" layer.v1.tar)
  cat >"$layout/file" <<JSON
{"architecture":"$(dpkg --print-architecture)","os":"linux","config":{"Env":["PATH=/usr/local/bin:/bin"],"Cmd":$command},
 "rootfs":{"type":"layers","diff_ids":["$(grep -o 'sha256:[0-9a-f]*' <<<"$layer")"]}}
JSON
  config=$(add_blob "$layout" "$layout/file" config.v1+json)
  echo "{\"schemaVersion\":2,\"config\":{$config},\"layers\":[{$layer}]}" >"$layout/file"
  manifest=$(add_blob "$layout" "$layout/file" manifest.v1+json)
  for name; do entries+="{$manifest,\"annotations\":{\"io.containerd.image.name\":\"$name\"}},"; done
  echo "{\"schemaVersion\":2,\"manifests\":[${entries%,}]}" >"$layout/index.json"
  echo '{"imageLayoutVersion":"1.0.0"}' >"$layout/oci-layout"
  tar -C "$layout" -c oci-layout index.json blobs
  rm -r "$dir" "$layout"
}

# Prints an image as an OCI archive. The image "large" has 500 MiB of random data. Any other name but busybox and
# postgres gives an image with 100 files in /files, each of which holds the image's name and its own number.
print_image() { # NAME
  [[ $1 =~ ^[a-z0-9]+$ ]] || die "an image's name is lower-case letters and digits"
  local dir file
  umask 022
  dir=$(mktemp -d "$LAB/image.XXXXXX")
  add_busybox "$dir"
  case $1 in
    busybox) ;;
    postgres) add_postgres "$dir" ;;
    large) mkdir "$dir/large" && for file in {001..500}; do head -c 1M /dev/urandom >"$dir/large/$file"; done ;;
    *) mkdir "$dir/files" && for file in {001..100}; do echo "$1 $file" >"$dir/files/$file"; done ;;
  esac
  # The runtime expects the name in full.
  pack_image "$dir" "$IDLE" "docker.io/lab/$1:1"
}
